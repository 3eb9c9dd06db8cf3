"""Stack traces, commands and calls, which people paste without a fence."""

import re
from collections.abc import Iterator

from sparkinfer.tasks.rich_text.marks import Kind, Mark

_FRAME = r"""(?:
    at\ (?:async\ |new\ )?[^\s(]++(?:\ \[as\ \w++\])?
      \ \((?![\d:]++\))(?:.*\.\w++:\d++|.*:\d++:\d++|native|<anonymous>|index\ \d++)\)(?:\ \{)?  # JavaScript
    | at\ (?:async\ )?(?=[^\s\d])\S+:\d++
    | at\ [A-Za-z_$][\w$]*+[./][^\s(]++\ ?\([^()\r\n]*+\)(?:\ in\ .+:(?:line\ )?\d++|\ ~?\[.*\])?  # Java, C#
    | \.\.\.\ \d++\ (?:more|common\ frames\ omitted) | ---\ End\ of\ [\w\ ]++---
    | (?:(?:\d++:\ )?from\ )?\S+:\d++:in\ [`'][^\r\n]*+  # Ruby
    | goroutine\ \d++\ \[.*\]: | \S+\.go:\d++(?:\ \+0x[\da-f]++)? | exit\ status\ \d++  # Go
    | (?:created\ by\ \S++(?:\ in\ goroutine\ \d++)?|[^\s(]++\([^\r\n]*+)(?=\r?\n[ \t]*+\S+\.go:\d)
    | \#\d++\ (?:\S+\(\d++\):\ [^\r\n]*+|\{main\})  # PHP
    | File\ "[^"\r\n]++",\ line\ \d++(?:,\ in\ \S++)?  # Python
)"""
_ERROR = rf"""(?:
    (?:Caused\ by:|Suppressed:|Exception\ in\ thread\ "[^"\r\n]*+"|Unhandled\ [Ee]xception[.:]|--->)
      \ (?:\w++\.)++[A-Z][^\r\n]*+
    | (?:Uncaught\ (?:\(in\ promise\)\ )?)?[\w.$]*(?:Error|Exception)(?:\ \[\w++\]|\ \(\w++\))?(?::[^\r\n]*+)?
      (?=\r?\n[ \t]*+{_FRAME}\r?$)
    | (?:panic|fatal\ error):[^\r\n]*+(?=\s++goroutine\ \d)
    | Traceback\ \(most\ recent\ call\ last\):(?:\r?\n[ \t][^\r\n]*+)*+(?:\r?\n[\w.]++:[^\r\n]*+)?
)"""
_STATEMENT = r"""(?:
    \$\ [a-z.][^\r\n]*+
    | (?:sudo\ )?(?:pip3?|npm|yarn|conda|brew|apt|apt-get|git|docker|kubectl|cargo)
      \ (?:install|add|update|run|build|clone|pull|push|commit|checkout|get|apply|start|test)
      \b[^\r\n]*+(?<![a-z][.?!])
    | (?:SELECT|INSERT|UPDATE|DELETE|CREATE|ALTER|DROP)\ .*;
    | (?:(?:const|let|var|int)\ )?[A-Za-z_][\w.]*+(?:\ =\ [\w.]++)?\(.*\);?(?<!\(s\))
    | (?:(?:def|class|function)\ \w++|(?:if|for|while)\ ?)\(.*\)(?::|\ ?\{)
)"""
_LINE_OF_CODE = re.compile(rf"^[ \t>]*+(?:{_ERROR}|{_FRAME}|{_STATEMENT})(?=[ \t]*+\r?$)", re.MULTILINE | re.VERBOSE)


def find_pasted_code(text: str) -> Iterator[Mark]:
    return (Mark(*line.span(), Kind.BREAK) for line in _LINE_OF_CODE.finditer(text))
