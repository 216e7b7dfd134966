// Shows the conversation. A turn is { question, reasoning, answer, html, note }.

import { markdownToHtml } from "./client.js";
import { $, copy, element, setText } from "./dom.js";

const scroller = $("scroller");
let follows = true, lastTop = 0;

// The end stays in view as it grows, unless the reader has scrolled up from it.
scroller.onscroll = () => {
  const isAtEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 4;
  follows = isAtEnd || (follows && scroller.scrollTop >= lastTop);
  lastTop = scroller.scrollTop;
};
const follower = new ResizeObserver(() => {
  if (follows) scroller.scrollTop = scroller.scrollHeight;
  lastTop = scroller.scrollTop;
});
follower.observe($("log"));
follower.observe(scroller);

const copyButton = (properties) => element("button", { type: "button", className: "copy", ...properties }, "Copy");

export class TurnView {
  #question;
  #reply;
  #reasoning = element("div", { className: "reasoning" });
  #thought = element("details", { open: true }, element("summary", {}, "Reasoning"), this.#reasoning);
  #answer = element("div", { className: "answer" });
  #note = element("span", { className: "note" });
  #copy = copyButton({ onclick: () => copy(this.turn.answer, this.#copy) });
  #formattedText = ""; // what `turn.html` was made from
  #isFormatting = false;

  constructor(turn) {
    this.turn = turn;
    this.#question = element("div", { className: "user", dir: "auto" }, turn.question);
    const footer = element("footer", {}, this.#copy, this.#note);
    this.#reply = element("div", { className: "assistant" }, this.#thought, this.#answer, footer);
    this.#answer.dir = "auto";
    this.#answer.onclick = ({ target }) => {
      if (target.matches(".copy")) copy(target.closest("figure").querySelector("pre").textContent, target);
    };
    if (turn.html) this.#formattedText = turn.answer;
    this.#draw(turn.html);
    this.update();
    follows = true;
    $("log").append(this.#question, this.#reply);
  }

  remove() {
    this.#question.remove();
    this.#reply.remove();
  }

  update({ isStreaming = false } = {}) {
    const { reasoning, answer, note } = this.turn;
    this.#reply.ariaBusy = isStreaming;
    this.#thought.hidden = !reasoning;
    this.#copy.hidden = isStreaming || !answer.trim();
    setText(this.#reasoning, reasoning);
    setText(this.#note, isStreaming ? (reasoning || answer ? "" : "Waiting for the first token…") : note);
    if (answer !== this.#formattedText) this.turn.html = null;
    this.#format();
  }

  /** One call at a time, and fewer for a long text, to leave the server's cores to the model. */
  async #format() {
    if (this.#isFormatting) return;
    this.#isFormatting = true;
    while (this.#formattedText !== this.turn.answer) {
      const text = (this.#formattedText = this.turn.answer);
      const html = await markdownToHtml(text).catch(() => null);
      if (text === this.turn.answer) this.turn.html = html;
      this.#draw(html);
      await new Promise((resolve) => setTimeout(resolve, 80 + Math.min(text.length / 15, 1500)));
    }
    this.#isFormatting = false;
  }

  #draw(html) {
    const answer = this.#answer;
    const blocks = html ? parse(html) : [element("div", { className: "plain" }, this.#formattedText)];
    answer.hidden = !this.#formattedText.trim();
    // Blocks that have not changed stay, and with them a selection, focus or sideways scroll.
    let kept = 0;
    while (answer.children[kept]?.isEqualNode(blocks[kept] ?? null)) kept++;
    while (answer.children[kept]) answer.lastChild.remove();
    answer.append(...blocks.slice(kept));
  }
}

/** The server has escaped the model's text, so all the tags are the server's own. */
function parse(html) {
  const { content } = element("template", { innerHTML: html });
  for (const link of content.querySelectorAll("a")) Object.assign(link, { target: "_blank", rel: "noreferrer" });
  for (const wide of content.querySelectorAll("pre, table")) wide.tabIndex = 0; // to scroll by keyboard
  for (const code of content.querySelectorAll("pre")) {
    const language = code.firstChild.className.replace("language-", "");
    const figure = element("figure", {}, element("figcaption", {}, element("span", {}, language), copyButton()));
    code.replaceWith(figure);
    figure.append(code);
  }
  return [...content.children];
}
