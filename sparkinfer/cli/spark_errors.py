"""One line for an error of Spark's. Its messages may quote a row, so only those that cannot are repeated."""

import re

_FIXES = {
    r"TIMESTAMP\(NANOS": (
        "The input has timestamps in nanoseconds, which Spark cannot read. Write them in microseconds, as pandas "
        "does with to_parquet(coerce_timestamps='us')."
    ),
    "DECIMAL_PRECISION_EXCEEDS_MAX_PRECISION": (
        "The input has decimals of more than 38 digits, which Spark cannot read. Write them as strings."
    ),
    r"(\S+) is not a Parquet file": r"\1 is not a Parquet file, or is cut short. Take it out, or pass --format.",
}
_ERRORS_WITHOUT_DATA = {
    *("AnalysisException", "ParseException"),
    *("Py4JError", "Py4JNetworkError", "PySparkImportError", "PySparkRuntimeError"),
}
_SYSTEM_ERROR = re.compile(
    r"(?:java\.(?:io|net|nio)\.|org\.apache\.hadoop\.|com\.amazonaws\.|software\.amazon\.)[\w.$]+Exception: .+"
    r"|(?:[\w.]+\.)?(?:AnalysisException|ClassNotFoundException|OutOfMemoryError|ModuleNotFoundError): .+"
    r"|ExecutorLostFailure .+|Python worker (?:exited|failed) .+"
    r"|\[INVALID_CONF_VALUE.+|spark\.[\w.]+ should be .+"
)


def describe(error: BaseException) -> str:
    text = str(error).strip()
    for pattern, fix in _FIXES.items():
        if found := re.search(pattern, text):
            return found.expand(fix)
    return f"Spark failed: {_cause(type(error).__name__, text)[:500].rstrip('.')}. --verbose shows the whole error."


def _cause(kind: str, text: str) -> str:
    first_line = text.partition("\n")[0]
    if kind in _ERRORS_WITHOUT_DATA or "JavaSparkContext" in first_line:
        causes = re.findall(r"^(?:Caused by)?: (.+)", text, re.MULTILINE)
        return str(causes[-1]) if causes else first_line
    if causes := _SYSTEM_ERROR.findall(text):
        return str(causes[-1])
    kinds = re.findall(r"^(?:Caused by: |: )?([\w.$]+(?:Exception|Error)): ", text, re.MULTILINE)
    condition = re.search(r"(?:^|Exception: )(\[[A-Z_.]+\])", text)
    file = re.search(r"while reading file (\S+)", text)
    parts = [kinds[-1] if kinds else kind, condition and condition[1], file and f"in {file[1]}"]
    return " ".join(filter(None, parts))
