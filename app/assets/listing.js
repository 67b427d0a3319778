// The browser's half of app/ui/listing.py. Text reaches the page only as text nodes.

import { LANGUAGES, element, highlight } from "./syntax.js";

const PAUSE_MS = 350;

// assets/gestures.js handles whatever has a `grip`.
function withGrip(row, text, rules, grip) {
  const start = text.indexOf("for ") + "for ".length;
  const button = element("button", "grip", grip.loop);
  highlight(row, text.slice(0, start), rules);
  row.append(Object.assign(button, { grip, ariaLabel: `Loop ${grip.loop} of ${grip.stage}`, ariaHasPopup: "dialog" }));
  highlight(row, text.slice(start + grip.loop.length), rules);
}

// assets/explainer.js draws the card, and with no token takes it away.
function explain(token) {
  window.dispatchEvent(new CustomEvent("nautilus-explain", { detail: token }));
}

class Listing {
  constructor(parent, editable) {
    this.root = parent.appendChild(element("div", "listing"));
    this.sheet = this.root.appendChild(element("div", "sheet"));
    this.lines = this.sheet.appendChild(element("div", "lines"));
    this.picked = { tags: [] };
    this.opened = new Set(); // headings, by their text
    this.root.onmousemove = ({ clientX, clientY, buttons }) => {
      const under = buttons ? [] : this.root.getRootNode().elementsFromPoint(clientX, clientY); // the textarea too
      explain(under.find((each) => each.matches(".line span")));
    };
    this.root.onmouseleave = () => explain(null);
    this.root.addEventListener("focusout", () => explain(null));
    if (editable) this.makeEditable();
    else this.makeChoosable();
  }

  makeChoosable() {
    Object.assign(this.root, { tabIndex: 0, role: "region" });
    this.lines.onclick = (event) => {
      const position = [...this.lines.children].indexOf(event.target.closest(".line"));
      if (getSelection().isCollapsed) this.choose(position === this.picked.position && this.picked.by === this ? -1 : position);
    };
    this.root.onkeydown = (event) => {
      const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
      if (event.key === "F1") this.explainLine(event);
      if (!step || event.altKey || !this.data.links.length) return;
      event.preventDefault();
      const rows = [...this.lines.children];
      const shown = rows.filter((row) => !row.hidden);
      const next = this.picked.by === this ? shown.indexOf(rows[this.picked.position]) + step : 0;
      const row = shown[Math.max(0, Math.min(next, shown.length - 1))];
      this.choose(rows.indexOf(row));
      row.scrollIntoView({ block: "nearest" });
      (row.querySelector("button") ?? this.root).focus({ preventScroll: true });
    };
  }

  makeEditable() {
    const input = (this.input = this.sheet.appendChild(element("textarea", "")));
    Object.assign(input, { spellcheck: false, autocapitalize: "off" });
    this.root.classList.add("editable");
    input.onbeforeinput = () => {
      this.replacesAll = input.selectionEnd - input.selectionStart === input.value.length;
    };
    input.oninput = () => {
      window.keeper.edit(this.data.field, input.value, this.replacesAll ? null : this.text, this.data.choices);
      this.draw(input.value);
      clearTimeout(this.timer);
      this.timer = setTimeout(() => window.keeper.flush(), PAUSE_MS);
    };
    input.onblur = () => window.keeper.flush();
    input.onscroll = () => input.scrollTo(0, 0); // the listing scrolls instead
    input.onclick = input.onkeyup = () => {
      const position = input.value.slice(0, input.selectionStart).split("\n").length - 1;
      if (this.picked.by !== this || this.picked.position !== position) this.choose(position);
    };
    input.onkeydown = (event) => {
      event.stopPropagation(); // or Streamlit would take letters for its shortcuts
      if (event.key === "F1") this.explainLine(event);
      if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) window.keeper.flush();
    };
  }

  explainLine(event) {
    event.preventDefault();
    const row = this.picked.by === this ? this.lines.children[this.picked.position] : null;
    explain(row?.querySelector(".noted") ?? row?.querySelector(".block, .warp, .thread, .term"));
  }

  // The caret stays with the text before it, or else with the text after it.
  replaceText(text) {
    const { value, selectionStart, selectionEnd } = this.input;
    const moved = (at) => (text.startsWith(value.slice(0, at)) ? at : Math.max(at + text.length - value.length, 0));
    this.input.value = text;
    this.input.setSelectionRange(moved(selectionStart), moved(selectionEnd));
  }

  update({ lastEdit, ...data }) {
    if (this.data && window.keeper.isAhead(this.data.field, lastEdit)) return; // it answers an older text
    if (data.text === this.text && JSON.stringify(data) === JSON.stringify(this.data)) return;
    const first = !this.data;
    const changed = first || data.text !== this.text;
    const moved = first || data.part !== this.data.part || (!changed && data.firstLine !== this.data.firstLine);
    this.data = data;
    this.root.classList.add(data.language);
    this.root.style[this.input ? "height" : "maxHeight"] = `${data.height}px`;
    (this.input ?? this.root).ariaLabel = data.label;
    if (this.input) {
      this.input.placeholder = data.placeholder;
      if (changed) this.replaceText(data.text);
    }
    this.draw(data.text);
    if (changed && this.picked.by === this) this.choose(-1);
    const typing = this.input?.matches(":focus");
    const wanted = data.faults[0] ?? data.marked?.[0];
    if (wanted && !typing) this.reveal(wanted - 1);
    else if (moved && !typing && data.firstLine > (first ? 1 : 0)) this.root.scrollTop = this.lines.children[data.firstLine - 1].offsetTop;
  }

  draw(text) {
    this.text = text;
    const rules = LANGUAGES[this.data.language];
    const current = text === this.data.text;
    const [marked, faults] = [new Set(this.data.marked), new Set(current ? this.data.faults : [])];
    const rows = text.split("\n").map((content, position) => {
      const row = element("div", "line");
      row.style.setProperty("--hang", `${Math.min(content.search(/\S|$/) + 4, 24)}ch`);
      const extras = (current && this.data.rows[position + 1]) || {};
      row.dataset.number = extras.folds ? "" : (extras.number ?? position + 1);
      row.classList.toggle("fault", faults.has(position + 1));
      row.classList.toggle("marked", marked.has(position + 1));
      row.classList.toggle("choosable", this.data.links[position]?.[1].length > 0);
      if (extras.folds) row.append(this.heading(content, extras));
      else if (extras.grip) withGrip(row, content, rules, extras.grip);
      else highlight(row, content, extras.note ? [...rules, ["word", /\w+/]] : rules); // any word can be noted
      const word = extras.note && [...row.children].find((token) => token.textContent === extras.note.word);
      if (word) Object.assign(word, { note: extras.note }).classList.add("noted");
      return row;
    });
    const held = this.lines.querySelector("button:focus");
    const place = [...this.lines.children].indexOf(held?.parentElement);
    this.lines.replaceChildren(...rows);
    this.fold();
    this.mark();
    if (!held) return;
    const buttons = [...this.lines.querySelectorAll("button")];
    const same = buttons.find((button) => button.ariaLabel === held.ariaLabel);
    (same ?? rows[place]?.querySelector("button") ?? this.root).focus();
  }

  heading(title, { folds, detail }) {
    const button = Object.assign(element("button", "heading"), { folds, ariaLabel: title });
    button.append(element("b", "", title), element("small", "", detail));
    button.onclick = () => {
      if (!this.opened.delete(title)) this.opened.add(title);
      this.fold();
    };
    return button;
  }

  fold() {
    let folded = 0;
    for (const row of this.lines.children) {
      row.hidden = folded-- > 0;
      const heading = row.querySelector(".heading");
      if (!heading) continue;
      heading.ariaExpanded = this.opened.has(heading.ariaLabel);
      folded = this.opened.has(heading.ariaLabel) ? 0 : heading.folds;
    }
  }

  choose(position) {
    const tags = this.data.links[position]?.[1] ?? [];
    window.dispatchEvent(new CustomEvent("nautilus-pick", { detail: { by: this, position, tags } }));
  }

  follow(picked) {
    this.picked = picked;
    const first = this.mark();
    if (first >= 0 && picked.by !== this) this.reveal(first);
  }

  // Returns the position of the first line that the pick marks.
  mark() {
    const { by, position: chosen, tags } = this.picked;
    const hits = [...this.lines.children].map((row, position) => {
      const carried = this.data.links[position]?.[0] ?? [];
      const hit = by === this ? position === chosen && tags.length > 0 : carried.some((tag) => tags.includes(tag));
      row.classList.toggle("picked", hit);
      return hit;
    });
    return hits.indexOf(true);
  }

  reveal(position) {
    const { offsetTop: top, offsetHeight } = this.lines.children[position] ?? this.lines.lastChild;
    const { scrollTop, clientHeight } = this.root;
    if (top < scrollTop || top + offsetHeight > scrollTop + clientHeight) this.root.scrollTop = top - clientHeight / 4;
  }
}

export default function ({ parentElement, data }) {
  const listing = (parentElement.listing ??= new Listing(parentElement, Boolean(data.field)));
  listing.update(data);
  listing.listener ??= (event) => listing.follow(event.detail);
  window.addEventListener("nautilus-pick", listing.listener);
  return () => window.removeEventListener("nautilus-pick", listing.listener);
}
