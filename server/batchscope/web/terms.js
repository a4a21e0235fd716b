// Turns glossary terms into buttons that show a definition. The definitions are in the page's footer.
import { getElement, render, setText } from "./dom.js";

// Group 1 is the term. Group 2 is a value that follows after a no-break space, as in "MBU 80%".
const TERM_PATTERN =
  /\b(KV|MBU|MFU|FLOP|step|ridge|ceiling|floor|prefill|decode|draft)s?\b(?=(\u00a0\S+)?)/gi;

// Returns virtual nodes for `text`, with a button for the first occurrence of each term.
export function linkGlossaryTerms(text) {
  const virtualNodes = [];
  const linkedTerms = new Set();
  let offset = 0;
  for (const match of text.matchAll(TERM_PATTERN)) {
    const [word, stem, value = ""] = match;
    const term = stem.toLowerCase();
    if (linkedTerms.has(term)) continue;
    linkedTerms.add(term);
    const button = ["button", { type: "button", class: "term", "data-term": term }, word];
    virtualNodes.push(text.slice(offset, match.index), [
      "span",
      { class: "nowrap" },
      button,
      value,
    ]);
    offset = match.index + word.length + value.length;
  }
  return [...virtualNodes, text.slice(offset)];
}

export const setTextWithGlossary = (id, text) => render(getElement(id), linkGlossaryTerms(text));

// Opens the popover below `termButton`, or above if it would not fit in the viewport.
function showDefinition(termButton) {
  const glossaryEntry = getElement(`term-${termButton.dataset.term}`);
  setText(
    "definition",
    `${glossaryEntry.textContent}. ${glossaryEntry.nextElementSibling.textContent}`,
  );
  const popover = getElement("definition");
  const buttonBox = termButton.getBoundingClientRect();
  popover.showPopover();

  const maxLeft = document.body.clientWidth - popover.offsetWidth - 8;
  const left = Math.max(8, Math.min(buttonBox.left, maxLeft));
  const fitsBelow = buttonBox.bottom + popover.offsetHeight + 12 < innerHeight;
  popover.style.left = `${scrollX + left}px`;
  const top = fitsBelow ? buttonBox.bottom + 6 : buttonBox.top - popover.offsetHeight - 6;
  popover.style.top = `${scrollY + top}px`;
}

for (const element of document.querySelectorAll(".glossary-text")) {
  render(element, linkGlossaryTerms(element.textContent));
}

addEventListener("click", ({ target }) => {
  if (target.dataset?.term) showDefinition(target);
});
