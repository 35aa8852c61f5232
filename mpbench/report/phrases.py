"""Lists and counts for sentences, and the grouping of names that share a description."""

from collections import Counter
from collections.abc import Iterable

from mpbench.report.summary import Line

MOST_NAMES = 6  # in a list under a table
FEW_NAMES = 4  # a longer list is worth replacing by words such as "the others"
_MOST_NAMES_IN_WORDS = 24


def listed(names: Iterable[str], most: int = MOST_NAMES) -> str:
    """Writes "a, b, c", or "a, b and 3 more" if there are over `most` different names."""
    distinct = list(dict.fromkeys(names))
    text = ", ".join(distinct[:most])
    return f"{text} and {len(distinct) - most} more" if len(distinct) > most else text


def grouped(described: Iterable[tuple[str, str]]) -> dict[str, list[str]]:
    """Takes pairs of a name and a text, and lists the names that share each text."""
    groups: dict[str, list[str]] = {}
    for name, text in dict.fromkeys(described):
        groups.setdefault(text, []).append(name)
    return groups


def commonest_text(groups: dict[str, list[str]]) -> str | None:
    """Gives the text whose many names can be called "the others", if every name has a text."""
    commonest = max(groups, key=lambda text: len(groups[text]), default="")
    if "" in groups or len(groups.get(commonest, [])) <= FEW_NAMES:
        return None
    return commonest


def named_by_format(described: list[tuple[Line, str]]) -> list[tuple[str, str]]:
    """Names each line by its format, and by its model too where the models' texts differ."""
    variants = Counter(name for name, _ in {(line.format, text) for line, text in described})
    return [
        (line.format if variants[line.format] == 1 else f"{line.model} in {line.format}", text)
        for line, text in described
    ]


def for_each(topic: str, described: list[tuple[str, str]]) -> str:
    """Makes one sentence of the names' texts, and names none if all have the same text."""
    groups = grouped(described)
    if list(groups) in ([], [""]):
        return ""
    if len(groups) == 1:
        return f"{topic}: {described[0][1]}."
    parts = [f"for {names}, {text}" for text, names in shortened(groups).items() if text]
    return f"{topic}: {'; '.join(parts)}."


def shortened(groups: dict[str, list[str]]) -> dict[str, str]:
    """Lists each text's names. If every name has a text, a long list goes last as "the others"."""
    commonest = commonest_text(groups)
    names_by_text = {text: in_words(names) for text, names in groups.items() if text != commonest}
    if commonest:
        names_by_text[commonest] = "the others" if names_by_text else "all of them"
    return names_by_text


def in_words(names: list[str]) -> str:
    """Writes "a, b and c"."""
    if len(names) > _MOST_NAMES_IN_WORDS:
        return listed(names, _MOST_NAMES_IN_WORDS)
    return f"{', '.join(names[:-1])} and {names[-1]}" if len(names) > 1 else names[0]
