"""`pattern` and `format`, as regular expressions that llguidance can compile."""

import re
from dataclasses import dataclass

_HEX = "[0-9a-fA-F]"
_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"{_OCTET}(\.{_OCTET}){{3}}"
_IPV6 = "|".join(
    [f"{_HEX}{{1,4}}(:{_HEX}{{1,4}}){{7}}"]
    + [
        (f"({_HEX}{{1,4}}:){{{left}}}" if left else ":")
        + (f"(:|(:{_HEX}{{1,4}}){{1,{7 - left}}})" if left < 7 else ":")
        for left in range(8)
    ]
)
_IPV4_PREFIX = rf"{_IPV4}/(3[0-2]|[12]?\d)"
_IPV6_PREFIX = rf"({_IPV6})/(12[0-8]|1[01]\d|[1-9]?\d)"
_FOURTH = "(0[48]|[2468][048]|[13579][26])"
_DATE = (
    rf"((\d\d{_FOURTH}|{_FOURTH}00)-02-29|([1-9]\d\d\d|0[1-9]\d\d|00[1-9]\d|000[1-9])-"
    r"((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31))"
)
_CLOCK = r"([01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_CLOCK}:[0-5]\d(\.\d+)?([Zz]|[+-]{_CLOCK})"
_ATOM = r"[\w!#$%&'*+/=?^`{|}~-]+"
_MAILBOX = rf"{_ATOM}(\.{_ATOM})*@([a-zA-Z0-9]+(-+[a-zA-Z0-9]+)*\.)+[a-zA-Z]{{2,}}"
_MAILBOX_LENGTHS = r"^[^@]{1,64}@([^.]{0,62}[^.-]\.)+[^.]{1,63}$"
_ZOD_MAILBOXES = r"^(?:[A-Za-z0-9_'+\-]+\.)*[A-Za-z0-9_'+\-]*", r"^(?!\.)(?!.*\.\.)(["


def _base64(digit: str) -> str:
    return f"({digit}{{4}})*({digit}[AQgw]==|{digit}{{2}}[AEIMQUYcgkosw048]=)?"


def _uuid(version: str, variant: str) -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}"


# JSON Schema's formats, pydantic's and zod's. llguidance's own dates have days that never were.
FORMAT_PATTERNS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[Tt]{_TIME}",
    "uuid": _uuid(_HEX, _HEX),
    **{f"uuid{version}": _uuid(str(version), "[89abAB]") for version in range(1, 9)},
    "ipv4": _IPV4,
    "ipvanyaddress": f"{_IPV4}|{_IPV6}",
    **dict.fromkeys(["ipv4interface", "ipv4network"], _IPV4_PREFIX),
    **dict.fromkeys(["ipv6interface", "ipv6network"], _IPV6_PREFIX),
    **dict.fromkeys(["ipvanyinterface", "ipvanynetwork"], f"{_IPV4_PREFIX}|{_IPV6_PREFIX}"),
    **dict.fromkeys(["base64", "byte"], _base64("[A-Za-z0-9+/]")),
    "base64url": _base64(r"[\w-]") + r"|([\w-]{4})*[\w-]([AQgw]|[\w-][AEIMQUYcgkosw048])",
    **dict.fromkeys(["email", "idn-email"], _MAILBOX),
    "name-email": rf"[\w][\w ]* <{_MAILBOX}>|{_MAILBOX}",
    "fraction": r"-?\d+(/[1-9]\d*|\.\d+)?",
    "json-pointer": "(/([^/~]|~[01])*)*",
    "jwt": r"[\w-]+\.[\w-]+\.[\w-]*",
}
# llguidance has these itself. Where a name differs, it admits the usual values of a wider format.
BUILT_IN_FORMATS = {name: name for name in ("duration", "hostname", "ipv6", "uri")} | {
    "idn-hostname": "hostname",
    "iri": "uri",
    "multi-host-uri": "uri",
    "url": "uri",
}
LONGEST = {"email": 254, "hostname": 253}
# These say what a string is for, and not how it is spelled.
FREE_FORMATS = {"binary", "password", "path", "file-path", "directory-path", "new-path", "unknown"}


def format_patterns(name: str, beside: str) -> list[str]:
    """llguidance gives up on intersecting an address with zod's pattern for one, and a length."""
    whole = f"^({FORMAT_PATTERNS[name]})$"
    if FORMAT_PATTERNS[name] != _MAILBOX:
        return [whole]
    return [_MAILBOX_LENGTHS] if beside.startswith(_ZOD_MAILBOXES) else [_MAILBOX_LENGTHS, whole]


def _bounded_decimal(found: re.Match[str]) -> str:
    digits = int(found["length"]) - 1
    whole, places = (min(digits, int(found[name] or digits)) for name in ("whole", "places"))
    return "|".join(rf"\d{{{n}}}\.\d{{0,{min(places, digits - n)}}}0*$" for n in range(whole + 1))


# Lookaheads that pydantic and zod write, and the same in terms that can be compiled.
_EQUIVALENTS = {
    r"^(?!^[-+.]*$)": r"^(?=[-+.]*[^-+.])",
    r"^(?!\.)(?!.*\.\.)": r"^(?=([^.]+\.)*[^.]*$)",
    r"^[A-Z]{2}(?!00|01|99)\d{2}": r"^[A-Z]{2}(0[2-9]|[1-8]\d|9[0-8])",
    r"^P(?:(\d+W)|(?!.*W)(?=\d|T\d)(\d+Y)?(\d+M)?(\d+D)?(T(?=\d)": (
        r"^(?=P.*[^T]$)P(?:(\d+W)|(\d+Y)?(\d+M)?(\d+D)?(T"
    ),
}
_DECIMAL = re.compile(
    r"(?<=\|)\(\?=\[\\d\.\]\{1,(?P<length>[1-9]\d?)\}0\*\$\)"
    r"\\d(\*|\{0,(?P<whole>\d\d?)\})\\\.\\d(\*|\{0,(?P<places>\d\d?)\})0\*\$(?=\)$)"
)

_ESCAPE = r"\\(?:[pPux]\{[^}]{1,64}\}|u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}|.)"
_QUANTIFIER = re.compile(r"[*+?]|\{\d+(?:,\d*)?\}")
_FLAGS = re.compile(r"\(\?[is]+\)|")
_TOKEN = re.compile(
    rf"\[(?:\[:\w+:\]|\\.|[^\]\\])*+\]?|\((?:\?(?:<?[=!]|[is]*:|P?<\w+>))?|{_ESCAPE}"
    rf"|{_QUANTIFIER.pattern}|.",
    re.DOTALL,
)
_IN_CLASS = re.compile(rf"\[:\w+:\]|{_ESCAPE}|[\[&~]|(?<=-)-", re.DOTALL)
_KNOWN_ESCAPE = re.compile(r"\\([dDwWsSfnrtv]|[pPux]\{.*|x..|u(?![dD][89a-fA-F])....)")
_ANCHORS = {"^": "^", r"\A": "^", "$": "$", r"\z": "$", r"\Z": "$"}
_ENDLESS = re.compile(r",\d{10,}")


class Unenforceable(Exception):
    pass


@dataclass
class _Group:
    opener: str
    branches: list[list["_Group | str"]]


def compilable(pattern: str) -> list[str]:
    """Patterns with no lookahead, which together say what this one in JavaScript's syntax does."""
    for start, equivalent in _EQUIVALENTS.items():
        if pattern.startswith(start):
            pattern = equivalent + pattern.removeprefix(start)
    pattern = _DECIMAL.sub(_bounded_decimal, pattern)
    (flags, *_) = _FLAGS.findall(pattern[:8])
    whole = _parse(pattern.removeprefix(flags), dot="." if "(?s" in pattern else r"[^\n\r]")
    conjuncts = [whole]
    if len(whole.branches) == 1:
        items = whole.branches[0][whole.branches[0][:1] == ["^"] :]
        for item in items:
            if not (isinstance(item, _Group) and item.opener == "(?="):
                break
            conjuncts.append(_Group("", [["^", _Group("(?:", item.branches)]]))
        if lookaheads := len(conjuncts) - 1:
            whole.branches = [["^", *items[lookaheads:]]]
    return [flags + _written(conjunct, True, True) for conjunct in conjuncts]


def _parse(pattern: str, dot: str) -> _Group:
    groups = [_Group("", [[]])]
    for token in _TOKEN.findall(pattern):
        branches = groups[-1].branches
        if token[0] == "(":
            groups.append(_Group("(?:" if token[-1] in "(>" else token, [[]]))
            branches[-1].append(groups[-1])
        elif token == ")" and len(groups) > 1:
            groups.pop()
        elif token == "|":
            branches.append([])
        else:
            branches[-1].append(dot if token == "." else _translated(token))
        if (token == ")" and branches is groups[0].branches) or len(groups) > 50:
            raise Unenforceable
    if len(groups) > 1:
        raise Unenforceable
    return groups[0]


def _translated(token: str) -> str:
    if token in _ANCHORS:
        return _ANCHORS[token]
    if token[0] == "\\":
        return _escape(token)
    if token[0] == "{":
        return _ENDLESS.sub(",", token) if token != "{" else r"\{"
    if token == "[^]":
        return r"[\s\S]"
    if token[0] == "[":
        if token == "[]" or token[-1] != "]":
            raise Unenforceable
        return "[" + _IN_CLASS.sub(_class_item, token[1:])
    return token


def _class_item(found: re.Match[str]) -> str:
    """Rust's syntax has nested classes and operators between them, where JavaScript's has text."""
    if found[0][0] == "\\":
        return r"\x08" if found[0] == r"\b" else _escape(found[0])
    return found[0] if len(found[0]) > 1 else "\\" + found[0]


def _escape(token: str) -> str:
    if _KNOWN_ESCAPE.fullmatch(token):
        return token
    if token == r"\0":
        return r"\x00"
    if len(token) != 2 or token[1].isalnum():  # a backreference, or a word boundary
        raise Unenforceable
    return rf"\x{{{ord(token[1]):x}}}"


def _written(group: _Group, is_first: bool, is_last: bool) -> str:
    """Anchors can be compiled only at the two ends of the whole pattern."""
    if group.opener[-1:] in ("=", "!"):
        raise Unenforceable
    branches = []
    for items in group.branches:
        texts = []
        for n, item in enumerate(items):
            after = items[n + 1] if n + 1 < len(items) else ""
            is_repeated = isinstance(after, str) and _QUANTIFIER.fullmatch(after)
            starts, ends = is_first and n == 0 and not is_repeated, is_last and not after
            if isinstance(item, _Group):
                item = _written(item, starts, ends)
            elif not {"^": starts, "$": ends}.get(item, n or not _QUANTIFIER.fullmatch(item)):
                raise Unenforceable
            texts.append(item)
        branches.append("".join(texts))
    return group.opener + "|".join(branches) + ")" * bool(group.opener)
