// Requests to the server, with the API key that the visitor has entered.

export const storeApiKey = (apiKey) => sessionStorage.setItem("key", apiKey);
export const getApiKey = () => sessionStorage.getItem("key");

// A valid key is ASCII. `fetch` throws on a header with a character such as a curly quote, so each
// non-ASCII character is replaced with a byte that can be sent, and that the server then rejects.
const toHeaderValue = (apiKey) => apiKey.replace(/[^ -~]/g, "\xff");

const createHttpError = (message, status) => Object.assign(new Error(message), { status });

// Sends a POST if there is a `body`, and otherwise a GET. Throws unless the response is a success.
// The error has a `status` if the server, or a proxy in front of the server, responded.
export async function sendRequest(path, { body, signal }) {
  const apiKey = getApiKey();
  const response = await fetch(path, {
    method: body ? "POST" : "GET",
    headers: apiKey ? { Authorization: `Bearer ${toHeaderValue(apiKey)}` } : {},
    body: body && JSON.stringify(body),
    signal,
  });
  if (response.ok) return response;
  const errorBody = await response.json().catch(() => null);
  const message =
    errorBody?.error?.message ?? `The server answered with status ${response.status}.`;
  throw createHttpError(message, response.status);
}

export const describeError = (error) =>
  error.status ? error.message : "The server does not answer.";

// Yields the JSON payload of each server-sent event in `response`, and throws on an error event.
export async function* readSseEvents(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let incompleteMessage = "";
  while (true) {
    const { done, value } = await reader.read();
    if (done) return;
    const messages = (incompleteMessage + value).split("\n\n");
    incompleteMessage = messages.pop();
    for (const message of messages) {
      if (!message.startsWith("data: {")) continue;
      const event = JSON.parse(message.slice("data: ".length));
      if (event.error) throw createHttpError(event.error.message, event.error.code);
      yield event;
    }
  }
}
