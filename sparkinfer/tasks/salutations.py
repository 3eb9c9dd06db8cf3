"""The lines that open and close a letter."""

import re

_GREETINGS = (
    "hi|hello|hey|dear|good (?:morning|afternoon|evening)|hallo|liebe[rs]?|sehr geehrter?|bonjour|chère|cher|hola"
)
_SIGN_OFFS = "thanks|thank you|thx|regards|wishes|sincerely|cheers|faithfully|grüßen?|cordialement|saludos"
_SIGN_OFFS_WITH_COMMA = "best|yours"
"""Without a comma after them, these are ordinary words."""

is_salutation = re.compile(
    rf"(?:(?:{_GREETINGS})\b[^,]{{0,40}}"
    rf"|(?:\w+ ){{0,2}}(?:{_SIGN_OFFS}|{_SIGN_OFFS_WITH_COMMA})(?: \w+){{0,2}}),$",
    re.IGNORECASE,
).match
"""Whether a line that ends in a comma greets or signs off, so that no sentence goes on below it."""

is_sign_off = re.compile(
    rf"(?!no )(?:(?:\w+ ){{0,2}}(?:{_SIGN_OFFS}|truly|the best|take care)"
    r"(?: again| a lot| in advance| so much| very much| and regards)?[,.!]?"
    rf"|(?:{_SIGN_OFFS_WITH_COMMA}|warmly|love|br|see you(?: soon)?|talk soon),)",
    re.IGNORECASE,
).fullmatch
"""Whether a line is a sign-off and nothing more, so that a signature may follow. "Thanks Anna," is not."""
