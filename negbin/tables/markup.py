"""What HTML, LaTeX and Markdown need so that text stays text, and a style sheet."""

import html
import re
import unicodedata

# Greys and tints are translucent and text keeps its colour, to suit light and dark themes alike.
STYLE = """<style>
div.negbin { line-height: 1.4; max-width: 64em; overflow-x: auto; }
div.negbin > * { margin: 0 0 0.9em; }
div.negbin .title { font-size: 1.15em; font-weight: 600; margin-bottom: 0.4em; }
div.negbin pre { background: none; color: inherit; padding: 0; white-space: pre-wrap; }
div.negbin table { border: none; border-collapse: collapse; color: inherit; font-size: inherit;
  font-variant-numeric: tabular-nums; table-layout: auto; width: auto; }
div.negbin caption { caption-side: top; color: inherit; font-weight: 600; padding: 0 0 0.2em;
  text-align: left; white-space: nowrap; }
div.negbin table tbody tr { background: none; }
div.negbin table th, div.negbin table td { border: none; padding: 0.15em 0 0.15em 1.4em;
  text-align: right; vertical-align: top; }
div.negbin table tbody th { font-weight: normal; }
div.negbin table .l { padding-left: 0.7em; text-align: left; }
div.negbin table tr > :first-child { padding-left: 0; }
div.negbin table thead th, div.negbin table td:not(.l) { white-space: nowrap; }
div.negbin table thead + tbody th { overflow-wrap: anywhere; min-width: 8em; }
div.negbin table thead tr, div.negbin table tr.rule { border-top: 1px solid #8889; }
div.negbin table thead tr, div.negbin table thead + tbody { border-bottom: 1px solid #8889; }
div.negbin table.marked tr > :not(:first-child) { padding-right: 1.6em; }
div.negbin table td span { display: inline-block; text-align: left; width: 0; }
div.negbin .footer { font-size: 0.85em; margin-top: -0.7em; opacity: 0.75; }
div.negbin .warning { background: #e8a3172b; border-left: 3px solid #e8a317; padding: 0.4em 0.7em; }
</style>"""

# pdfLaTeX has these only as mathematics, and stops at them in text.
_GREEK = "alpha beta gamma delta epsilon zeta eta theta iota kappa mu nu xi pi rho sigma tau phi"
_GREEK += " chi psi omega Gamma Delta Theta Pi Sigma Phi Psi Omega"
_SYMBOLS = {
    **{
        unicodedata.lookup(f"GREEK {'SMALL' if name.islower() else 'CAPITAL'} LETTER {name}"): name
        for name in _GREEK.split()
    },
    "\N{GREEK SMALL LETTER LAMDA}": "lambda",
    "\N{LESS-THAN OR EQUAL TO}": "leq",
    "\N{GREATER-THAN OR EQUAL TO}": "geq",
    "\N{NOT EQUAL TO}": "neq",
    "\N{ALMOST EQUAL TO}": "approx",
    "\N{INFINITY}": "infty",
}
_LATEX_ESCAPES = str.maketrans(
    {
        **{character: "\\" + character for character in "&%$#_{}"},
        # After a line break, these would be read as its arguments.
        **{character: "{" + character + "}" for character in "[]*"},
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "`": r"\textasciigrave{}",
        '"': r'\texttt{"}',
        **{character: f"$\\{name}$" for character, name in _SYMBOLS.items()},
        **{chr(0x2080 + digit): f"$_{digit}$" for digit in range(10)},  # Subscripts, as in CO2.
        "\N{MINUS SIGN}": "$-$",
        "\N{LEFT SINGLE QUOTATION MARK}": "`",
        "\N{RIGHT SINGLE QUOTATION MARK}": "'",
    }
)
_CONTROL = re.compile(r"[\x00-\x1f\x7f]")
_MINUS = re.compile(r"(?:(?<![^\s(])|(?<=\{\[\}))-(?=\d|Inf)")
_JOINT = re.compile(r"(?<=[:_])(?=[A-Za-z])|(?=\{\[\})")
_DOUBLED_HYPHEN = re.compile(r"-(?=-)")
# What could open emphasis, code, a link, a cell, mathematics, a citation, a heading or a list.
_MARKDOWN_SYNTAX = re.compile(
    r"[\\`*|$^@]|(?<![^\W_])_|_(?![^\W_])|~(?! )|(?<=\])[(\[{]|^[#\[:]|^[-+](?=[-\s]|$)"
)
_LIST_NUMBER = re.compile(r"^(\(?\d+)([.)] )")


def one_line(text: str) -> str:
    """Replace line breaks and other control characters, which would tear a table."""
    return _CONTROL.sub(" ", text)


def escape_latex(text: str) -> str:
    r"""Write `text` so that LaTeX prints it as it is.

    Examples
    --------
    >>> print(escape_latex("a_b & -1.5%"))
    a\_b \& $-$1.5\%
    """
    escaped = one_line(text).translate(_LATEX_ESCAPES)
    escaped = escaped.replace(r"\textasciitilde{} ", r"$\sim$ ")  # As a formula has it.
    return _DOUBLED_HYPHEN.sub("-{}", _MINUS.sub("$-$", escaped))


def breakable(labels: list[str]) -> list[str]:
    """Let labels that are escaped for LaTeX run over several lines, even if they have no spaces."""
    jointed = (_JOINT.sub(r"\\allowbreak{}", label) for label in labels)
    return [label and rf"\raggedright\hangindent=1em {label}" for label in jointed]


def escape_markdown(text: str) -> str:
    r"""Write `text` so that Markdown shows it as it is.

    Examples
    --------
    >>> print(escape_markdown("zero_I(a*b | c<1)"))
    zero_I(a\*b \| c&lt;1)
    """
    escaped = _MARKDOWN_SYNTAX.sub(r"\\\g<0>", one_line(text).strip())
    return html.escape(_LIST_NUMBER.sub(r"\1\\\2", escaped), quote=False)
