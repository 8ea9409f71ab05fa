// Arithmatex wraps each formula in two-character delimiters: in a span if inline, else in a div.
for (const element of document.querySelectorAll(".arithmatex")) {
  const source = element.textContent.trim().slice(2, -2);
  katex.render(source, element, { displayMode: element.tagName === "DIV", throwOnError: false });
}
