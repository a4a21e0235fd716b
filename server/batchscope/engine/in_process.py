"""An engine in the caller's own process, for warm-up and for measurements."""

from array import array
from collections.abc import Collection

from batchscope.engine.factory import LoadedModel, create_engine
from batchscope.protocol import AddSequenceRequest, EngineReport, SequencesAdmitted
from batchscope.scheduler.sequence import SamplingParams
from batchscope.worker.interface import ModelRunner


class InProcessEngine[Runner: ModelRunner]:
    def __init__(self, model: LoadedModel[Runner]) -> None:
        self.runner = model.runner
        self.events: list[EngineReport | SequencesAdmitted] = []
        self.engine = create_engine(model, send_event=self.events.append)

    def add_sequence(
        self, sequence_id: int, prompt_token_ids: Collection[int], sampling_params: SamplingParams
    ) -> None:
        """All sequences count as one request, so the token budget is never reduced for them."""
        request = AddSequenceRequest(
            sequence_id=sequence_id,
            token_ids=bytearray(array("i", prompt_token_ids)),
            num_prompt_tokens=len(prompt_token_ids),
            sampling_params=sampling_params,
        )
        self.engine.handle_command(request)

    def run_until_idle(self) -> list[EngineReport]:
        """Returns the reports of the steps that this call ran."""
        self.events.clear()
        self.engine.reporter.start_busy_period()
        while self.engine.is_busy:
            self.engine.step()
        return [event for event in self.events if isinstance(event, EngineReport)]
