// The playground: the next token's probabilities, samples from them, and a streamed completion.
import { describeError, readSseEvents, sendRequest } from "./api.js";
import { createBar, getElement, render, setText } from "./dom.js";
import { formatNumber } from "./format.js";

// Each is both a field of the request and the id of a slider.
const SAMPLING_PARAMS = ["temperature", "top_k", "top_p"];
const DEBOUNCE_MS = 80;
const WHITESPACE_SYMBOLS = { "\n": "↵", "\r": "←", "\t": "→", " ": "·" };

function buildRequestBody() {
  const body = { prompt: getElement("prompt").value };
  for (const name of SAMPLING_PARAMS) body[name] = Number(getElement(name).value);
  return body;
}

const escapeWhitespace = (text) =>
  text.replace(/[\n\r\t ]/g, (character) => WHITESPACE_SYMBOLS[character]);

// A token that is an incomplete UTF-8 sequence arrives as `bytes:\xe6`, or contains U+FFFD.
const isPartialCharacter = (text) => /^bytes:(\\x\w\w)+$|\ufffd/.test(text);

function createSampleButton({ text }, seed) {
  const state = isPartialCharacter(text) ? { disabled: "" } : { value: text };
  return ["button", { type: "button", title: `Seed ${seed}`, ...state }, escapeWhitespace(text)];
}

// `tokens` are the most probable tokens. A token's `raw` is the model's probability, and `shaped`
// is the probability after temperature, top-k and top-p, which leave `candidateCount` tokens.
function drawProbabilities({ tokens, survivors: candidateCount, rolls: samples }) {
  const maxProbability = Math.max(tokens[0].raw, ...tokens.map((token) => token.shaped));
  const gridCells = tokens.flatMap(({ text, raw, shaped }) => [
    ["code", { class: shaped ? "" : "filtered" }, escapeWhitespace(text)],
    [
      "div",
      { class: "bars" },
      createBar("shaped", shaped / maxProbability),
      createBar("raw", raw / maxProbability),
    ],
    ["span", {}, `${(100 * shaped).toFixed(1)}%`],
  ]);
  render(getElement("probabilities"), gridCells);

  const shownProbability = tokens.reduce((sum, token) => sum + token.shaped, 0);
  const remainingPercent = (100 * Math.max(0, 1 - shownProbability)).toFixed(1);
  const candidates =
    candidateCount === 1 ? "Only 1 token" : `${candidateCount.toLocaleString("en")} tokens`;
  setText(
    "candidates-note",
    `${candidates} can be drawn. Those not shown share ${remainingPercent}%.`,
  );

  render(getElement("samples"), samples.map(createSampleButton));
  const hasPartialCharacter = samples.some(({ text }) => isPartialCharacter(text));
  const partialCharacterNote = hasPartialCharacter
    ? " Part of a character (bytes:) cannot be added."
    : "";
  setText("samples-note", `Choose a roll to add it to the prompt.${partialCharacterNote}`);
}

let areProbabilitiesStale = true;
function setProbabilitiesStale(isStale) {
  areProbabilitiesStale = isStale;
  for (const id of ["probabilities", "candidates-note", "samples"]) {
    getElement(id).classList.toggle("stale", isStale);
  }
}

function showSliderValues() {
  for (const name of SAMPLING_PARAMS) {
    const slider = getElement(name);
    const isDisabled = name === "top_k" && slider.value === "0";
    slider.nextElementSibling.textContent = isDisabled ? "off" : slider.value;
  }
}

// Each call aborts the previous request, so the prefill of an outdated prompt delays nothing.
let probabilitiesAbortController = null;
export async function refreshProbabilities() {
  showSliderValues();
  setProbabilitiesStale(true);
  probabilitiesAbortController?.abort();
  probabilitiesAbortController = new AbortController();
  const { signal } = probabilitiesAbortController;
  await new Promise((resolve) => setTimeout(resolve, DEBOUNCE_MS));
  try {
    const response = await sendRequest("playground/odds", { body: buildRequestBody(), signal });
    drawProbabilities(await response.json());
  } catch (error) {
    if (signal.aborted) return;
    for (const id of ["probabilities", "samples", "samples-note"]) getElement(id).replaceChildren();
    setText("candidates-note", describeError(error));
  }
  setProbabilitiesStale(false);
}

let generationAbortController = null; // set only while a completion is streaming
async function streamCompletion() {
  generationAbortController = new AbortController();
  const { signal } = generationAbortController;
  const completion = getElement("completion");
  const requestTime = performance.now();
  let firstTokenTime;
  setText("generate", "Stop");
  setText("completion", "");
  setText("generation-status", "Waiting for the first token");
  try {
    const response = await sendRequest("playground/generate", { body: buildRequestBody(), signal });
    for await (const { choices, usage } of readSseEvents(response)) {
      firstTokenTime ??= performance.now();
      completion.append(choices[0]?.text ?? "");
      completion.scrollTop = completion.scrollHeight;

      let status = `First token in ${Math.round(firstTokenTime - requestTime)} ms`;
      // Only the last event has `usage`. The first token comes from the prefill.
      const decodeTokenCount = (usage?.completion_tokens ?? 1) - 1;
      if (decodeTokenCount) {
        const decodeMs = performance.now() - firstTokenTime;
        status += `, then ${formatNumber((1e3 * decodeTokenCount) / decodeMs)} tokens/s`;
      }
      setText("generation-status", status);
    }
  } catch (error) {
    setText("generation-status", signal.aborted ? "Stopped" : describeError(error));
  }
  generationAbortController = null;
  setText("generate", "Generate");
}

// The second click of a double click is ignored, because the first has changed what it would do.
const isRepeatedClick = (event) => event.detail > 1;

getElement("generate").onclick = (event) => {
  if (isRepeatedClick(event)) return;
  if (generationAbortController) {
    generationAbortController.abort();
  } else {
    streamCompletion();
  }
};
getElement("samples").onclick = (event) => {
  if (isRepeatedClick(event) || areProbabilitiesStale || !event.target.value) return;
  getElement("prompt").value += event.target.value;
  refreshProbabilities();
};
getElement("playground-form").oninput = refreshProbabilities;
