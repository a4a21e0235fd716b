# A few model-written and model-labelled questions, to compare backends. It measures no ability.
task: smoke
dataset_path: json
dataset_kwargs:
  data_files: {test: configs/lm-eval/smoke.jsonl}
test_split: test
output_type: multiple_choice
doc_to_text: text
doc_to_choice: choices
doc_to_target: 0
metric_list:
  - {metric: acc, aggregation: mean, higher_is_better: true}
