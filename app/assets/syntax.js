// Colours code. Text reaches the page only as text nodes.

const LEVEL_WORDS = [
  ["thread", /\bthreadIdx(?:\.[xyz])?|\b\w+_(?:local|acc)\w*|\b(?:local|registers)\b/],
  ["warp", /\b__shfl\w+|\b__syncwarp|\b(?:warp|lane)s?\b/],
  ["block", /\bblockIdx(?:\.[xyz])?|\b\w+_shared\w*|\b__shared__|\b__syncthreads|\bshared(?! out)(?: memory)?\b/],
];
const TERM = ["term", /\b(?:unrolled|vectorized|pipelined|swizzled|persistent|repaired|vthread|wgmma|mma|tma)\b/];
const NUMBER = ["number", /\b\d[\w.]*/];
export const LANGUAGES = {
  python: [
    ["comment", /#.*/],
    ...LEVEL_WORDS,
    TERM,
    ["keyword", /\b(?:for|in|if|else|and|or|not|import|from|as|range|b?float\d+|float8_\w+|u?int\d+|bool)\b|(?<=\.)\w+(?=\()/],
    NUMBER,
  ],
  cpp: [
    ["comment", /\/\/.*|^\s*#.*/],
    ...LEVEL_WORDS,
    ["keyword", /\b(?:for|if|else|return|const|extern|void|int|long|unsigned|char|bool|float\d?|double|template|typename|using|struct|asm|volatile|__\w+__)\b/],
    NUMBER,
  ],
  asm: [["comment", /\/\/.*|\/\*.*?\*\//], ["keyword", /(?<=^\s*|\*\/\s+)[a-zA-Z][\w.:]*/], NUMBER],
  text: [],
};

export function element(tag, className, text = "") {
  return Object.assign(document.createElement(tag), { className, textContent: text });
}

export function highlight(parent, text, rules) {
  let end = 0;
  const pattern = new RegExp(rules.map(([, rule]) => `(${rule.source})`).join("|") || "$^", "g");
  for (const match of text.matchAll(pattern)) {
    if (!match[0]) continue;
    const [kind] = rules[match.slice(1).findIndex(Boolean)];
    const token = element("span", kind, kind === "comment" ? "" : match[0]);
    if (kind === "comment") highlight(token, match[0], [...LEVEL_WORDS, TERM]);
    parent.append(text.slice(end, match.index), token);
    end = match.index + match[0].length;
  }
  parent.append(text.slice(end));
}
