"""Distinguish a context overflow from other provider errors, and parse its token counts.

Status and error codes differ between providers, so errors are classified by their text. They are read by
duck typing, and no SDK is imported.
"""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Literal, NamedTuple

from threadstore.telemetry import log_failure


@dataclass(frozen=True)
class Overflow:
    """A provider's rejection of a request as too long. A count is `None` unless it was given in tokens."""

    limit: int | None = None
    """The model's token limit."""

    actual: int | None = None
    """The size of the rejected request, including `completion` if that is set."""

    completion: int | None = None
    """The tokens that the request reserved for the reply."""

    @property
    def shrink_helps(self) -> bool:
        """False if `completion` alone fills the context window, so that no prompt would fit."""
        return self.limit is None or self.completion is None or self.completion < self.limit


type Classifier = Callable[[BaseException], Overflow | None]

_classifiers: list[Classifier] = []


def register_overflow(classifier: Classifier) -> Classifier:
    """Add a classifier for another kind of error to `classify_overflow`. Works as a decorator.

    Args:
        classifier: Called with the error and each of its causes, before the built-in rules apply. It returns
            an `Overflow`, or `None` if it does not recognize one. The latest registration is called first.

    Returns:
        `classifier`, unchanged.
    """
    if classifier not in _classifiers:
        _classifiers.insert(0, classifier)
    return classifier


def classify_overflow(error: BaseException) -> Overflow | None:
    """Return the context overflow that `error` or one of its causes reports, or `None` if there is none.

    Args:
        error: An exception from any provider's client or from a framework that wraps one.
    """
    chain = _collect_causes(error)
    for classifier in tuple(_classifiers):
        for exception in chain:
            try:
                overflow = classifier(exception)
            except Exception as failure:
                # The provider's error is being handled, and the classifier's must not replace it.
                log_failure(f"The overflow classifier {classifier!r}", failure)
                continue
            if isinstance(overflow, Overflow):
                return overflow

    all_details = [_read_error(exception) for exception in chain]
    # A wrapper often repeats the text but drops the status, so a rate limit in any cause decides.
    if any(map(_is_auth_or_quota_error, all_details)):
        return None
    overflows = [_parse_token_counts(details.text) for details in all_details if _is_overflow(details)]
    return min(overflows, key=_count_unknown_fields, default=None)


def _count_unknown_fields(overflow: Overflow) -> int:
    return (overflow.limit, overflow.actual, overflow.completion).count(None)


class MediaRefusal(NamedTuple):
    """An overflow in a unit other than tokens, with the limit if the provider stated it."""

    unit: Literal["bytes", "media"]
    limit: int | None


def parse_media_refusal(error: BaseException) -> MediaRefusal | None:
    """Return the refusal if `error`, which is an overflow, is about a request's bytes or its media count."""
    for details in map(_read_error, _collect_causes(error)):
        if _TOO_MUCH_MEDIA.search(details.text):
            match = _MEDIA_COUNT_LIMIT.search(details.text)
            return MediaRefusal("media", int(match[1]) if match else None)
        has_byte_limit = details.status == 413 or _TOO_MANY_BYTES.search(details.text)
        if has_byte_limit and not re.search("token|WINDOW", details.text):
            match = _BYTE_LIMIT.search(details.text)
            return MediaRefusal("bytes", int(match[1]) * _BYTES_PER_UNIT[match[2][0]] if match else None)
    return None


def is_thinking_mismatch(error: BaseException) -> bool:
    """Return True if Anthropic rejected a thinking block because the messages before it have changed."""
    return any(
        "bound to a different conversation" in _read_error(exception).text
        for exception in _collect_causes(error)
    )


@dataclass(frozen=True)
class _ErrorDetails:
    """The content of one exception, independent of the client that raised it."""

    status: int | None
    class_names: str
    """The names of its class and base classes, in lower case."""
    text: str
    """Its message, codes and body, one field per line, with `_NORMALIZATIONS` applied."""


_MAX_CAUSES = 32
_MAX_FIELDS = 100
_MAX_JSON_BYTES = 1_000_000
_MAX_CHARACTERS = 4000
# Validation errors echo the request, and a user's text must not be classified as the provider's.
_ECHOED_REQUEST_FIELDS = frozenset({"input", "messages", "prompt", "content", "request", "failed_generation"})


def _collect_causes(error: BaseException) -> list[BaseException]:
    # `__context__` is excluded: a failure while handling an overflow is not an overflow.
    chain = [error]
    for exception in chain:
        # A task group wraps even a single error.
        members = _get_field(exception, "exceptions")
        only_member = members[0] if isinstance(members, tuple) and len(members) == 1 else None
        for cause in (_get_field(exception, "__cause__"), only_member):
            if isinstance(cause, BaseException) and all(cause is not seen for seen in chain):
                chain.append(cause)
        if len(chain) >= _MAX_CAUSES:
            break
    return chain


def _get_field(source: object, name: str) -> object:
    try:
        return source.get(name) if isinstance(source, Mapping) else getattr(source, name, None)
    except Exception:
        return None


def _read_error(error: BaseException) -> _ErrorDetails:
    response = _get_field(error, "response")
    statuses = (
        _get_field(error, "status_code"),
        _get_field(response, "status_code"),
        _get_field(_get_field(response, "ResponseMetadata"), "HTTPStatusCode"),
        _get_field(error, "status"),
        _get_field(error, "code"),
    )
    status = next((status for status in statuses if isinstance(status, int) and 100 <= status < 600), None)
    bodies = (_get_field(error, "body"), _get_field(response, "Error"), _get_loaded_body(response))
    body = next((body for body in bodies if isinstance(body, dict | list | str | bytes)), None)
    lines: list[str] = []
    with suppress(Exception):
        lines += _flatten_fields([_get_field(error, "code"), _parse_body(body)])
    with suppress(Exception):
        # The SDKs repeat the body in the message, including the echoed request.
        lines.append(
            _truncate_middle(str(error)).partition("{")[0]
            if isinstance(body, dict)
            else _truncate_middle(str(error))
        )
    text = _truncate_middle("\n".join(dict.fromkeys(lines))).lower()
    for pattern, replacement in _NORMALIZATIONS:
        text = pattern.sub(replacement, text)
    return _ErrorDetails(status, " ".join(base.__name__ for base in type(error).__mro__).lower(), text)


def _get_loaded_body(response: object) -> object:
    # `requests` would download an unread body here, so use only a body that is already in memory.
    return _get_field(response, "_content")


def _parse_body(body: object) -> object:
    if isinstance(body, str | bytes) and len(body) <= _MAX_JSON_BYTES:
        with suppress(ValueError, RecursionError):
            return json.loads(body)
    return body


def _flatten_fields(body: object) -> Iterator[str]:
    queue: list[tuple[object, object]] = [("", body)]
    for key, value in queue:
        capacity = max(0, _MAX_FIELDS - len(queue))
        if isinstance(value, bytes):
            value = value[:_MAX_CHARACTERS].decode("utf-8", "replace")
        if isinstance(value, dict):
            queue += [
                item for item in islice(value.items(), capacity) if item[0] not in _ECHOED_REQUEST_FIELDS
            ]
        elif isinstance(value, list):
            queue += [(key, item) for item in value[:capacity]]
        elif isinstance(value, str):
            yield _truncate_middle(value)
        elif isinstance(value, int):
            yield f"{key}: {value}"


def _truncate_middle(text: str) -> str:
    half = _MAX_CHARACTERS // 2
    return text if len(text) <= _MAX_CHARACTERS else f"{text[:half]}\n{text[-half:]}"


def _compile_alternatives(*patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(patterns))


# Replacing synonyms keeps the patterns below short. Uppercase tokens cannot occur in the lowercased text.
_NORMALIZATIONS = (
    (_compile_alternatives(r"\\u003e", "&gt;"), ">"),
    (_compile_alternatives(r"\\u003c", "&lt;"), "<"),
    (_compile_alternatives(r"\\n"), "\n"),
    # Clients add the status and the path, which would match as a token count and as the prompt.
    (_compile_alternatives(r"(?m)^(?=[45]\d\d )"), "status "),
    (_compile_alternatives(r"(?<=status \d{3}) ", r"/messages\b"), "; "),
    (_compile_alternatives(r"[`'\"\\*]", r"https?://[\w.-]+", r"(?<=\d),(?=\d{3}(?!\d))"), ""),
    (
        _compile_alternatives(
            r"max(?:imum)?[ _]?(?:new|output|completion)[ _]?tokens",
            r"max_?tokens(?:_to_sample)?|max tokens(?= must| is too)|maximum tokens you requested",
        ),
        "ALLOWANCE",
    ),
    # These name a setting or a field, not the prompt.
    (_compile_alternatives(r"prompt_cache\w*", r"\b(?:messages|input)(?:\[\d|\.\d)\S*"), "FIELD"),
    (_compile_alternatives(r"[_\t ]+"), " "),
    (
        _compile_alternatives(
            r"context[ -]?(?:length|window|size|limit)(?: limit| size)?|\b(?:n|num) ctx\b",
            r"max(?:imum)? (?:supported )?(?:model|seq|sequence) len(?:gth)?|model max(?:imum)? length",
            r"max total tokens",
        ),
        "WINDOW",
    ),
)

_AUTH_OR_QUOTA_STATUSES = frozenset({401, 402, 429})
_RATE_OR_QUOTA = _compile_alternatives(
    r"rate[ -]?limit|throttl|quota|too many requests|please wait|retry after|enqueued|overloaded",
    r"\b(?:tokens?|requests?) ?(?:per|/) ?(?:sec|min|hour|day|week|month)|\b[io]?[tr]p[mdh]\b",
    r"\b(?:hourly|daily|weekly|monthly)\b|(?:usage|spending|plan) ?limit|credits|billing|balance|budget has",
    # Pydantic AI's limits on what one run may spend.
    r"exceed(?:ed)? the (?:input|output|total) tokens limit of",
    r"per[ -](?:second|minute|hour|day|month)|(?:status|code|http)\W{0,3}4(?:02|29)\b|\b4(?:02|29):",
    r"频率|配额|额度|余额|限流|每分钟",
)
_OVERFLOW_CLASSES = _compile_alternatives(r"context(?:window|length)?(?:overflow|exceeded)", r"prompttoolong")
_SENTENCE_END = _compile_alternatives(r"\n", r"[.!?] ", "。")
_EXCEEDS_LIMIT = _compile_alternatives(
    r"exceed|(?<!took )too (?:long|large|big|many)|(?:longer|larger|greater|bigger|more) than|overflow",
    r"(?:above|over|beyond) (?:the|this|its)\b|(?:not|nt) fit|reached|is full|ran out|\d (?:tokens )?>",
    r"(?:must|should) (?:be|have) (?:<|less|fewer|at most|under)|only supports|at most|is (?:only|just) \d",
)
_MENTIONS_PROMPT = _compile_alternatives(
    r"\b(?:prompts?|inputs?|messages|message tokens|conversation|history)\b(?! should| argument| validation)",
    r"tokens in (?:the )?request|request has|total (?:number of |message )?token",
)
_MENTIONS_REPLY = _compile_alternatives(r"ALLOWANCE|\b(?:output|completion|response|generat\w+|thinking)\b")
_MENTIONS_FIELD = _compile_alternatives(
    r"FIELD|\b(?:string|array|stop|name|id|description|schema|file|image|audio|url)s?\b"
)
_PROMPT_SYNONYMS = r"\b(?:prompt|inputs?|messages?|conversation|history|context|request)"
_MENTIONS_TOKEN_COUNT = _compile_alternatives(
    rf"{_PROMPT_SYNONYMS}s? (?:\w+ )?(?:tokens?|length)|(?:prompt|input) of|\d (?:input |prompt )?tokens",
    r"tokens? (?:limit|count|quantity|in request)|too many (?:\w+ )?tokens",
    r"(?:number of|total|requested) tokens",
    r"(?:prompt|input) exceeds.{0,30}(?:length|token|limit)|max(?:imum)? (?:allowed )?tokens",
)
_EXPLICIT_OVERFLOW = _compile_alternatives(
    rf"{_PROMPT_SYNONYMS}(?: length| size| text)? (?:is |was |are )?too (?:long|large|big)",
    r"(?:max|maximum|configured) (?:WINDOW|(?:prompt|input) length) (?:is|of) \d",
    r"context (?:the )?overflow|context exceeded|> ?=? ?WINDOW",
    r"reduce the (?:length of the (?:messages|prompt|input)|(?:input|prompt) (?:length|token))",
    r"range of input length|WINDOW of only",
    # vLLM subtracts the prompt from the window, then complains about the result.
    r"ALLOWANCE must be at least 1, got -\d",
    r"(?:输入|上下文|提示词|对话|prompt|messages).{0,20}(?:超长|过长|太长|(?:长度|数)超|超[过出].{0,12}(?:长度|上限|限制|token))",
)
_TOO_MANY_BYTES = _compile_alternatives(
    r"(?:payload|entity|body|content) (?:is )?too large|too many total text bytes",
    r"(?:request|payload|body)(?: size| length)? (?:\S+ )?exceed(?:s|ed)? .{0,30}(?:size|bytes|\d ?mb)",
    r"(?:request|payload|body) size (?:limit )?exceed|\b413 status|(?:status|code|http|error)\W{0,3}413\b",
)
_TOO_MUCH_MEDIA = _compile_alternatives(
    r"too (?:many images|much media)|\d images,? exceed|maximum number of images|at most \d+ image",
)
_MEDIA_COUNT_LIMIT = re.compile(
    r"(?:>|at most|max(?:imum)?(?: allowed| number of images)?(?: is| of|:)?) \(?(\d{1,9})\b"
)
_BYTE_LIMIT = re.compile(r"(?:limit|maximum|max)\b\D{0,30}(?<![\d.])(\d{1,12}) ?(bytes|[km]i?b)\b")
_BYTES_PER_UNIT = {"b": 1, "k": 10**3, "m": 10**6}


def _is_auth_or_quota_error(details: _ErrorDetails) -> bool:
    if details.status not in _AUTH_OR_QUOTA_STATUSES and not _RATE_OR_QUOTA.search(
        f"{details.class_names} {details.text}"
    ):
        return False
    # Gateways pass an overflow on under a status of their own, 429 included.
    return not re.search(r"WINDOW exceeded|exceeds? .{0,30}WINDOW|maximum WINDOW is \d", details.text)


def _is_overflow(details: _ErrorDetails) -> bool:
    return bool(
        details.status == 413
        or _OVERFLOW_CLASSES.search(details.class_names)
        or _EXPLICIT_OVERFLOW.search(details.text)
        or _TOO_MANY_BYTES.search(details.text)
        or _TOO_MUCH_MEDIA.search(details.text)
        or any(map(_is_overflow_sentence, _SENTENCE_END.split(details.text)))
    )


def _is_overflow_sentence(sentence: str) -> bool:
    """Return True if `sentence` reports too many tokens in the prompt, not in the reply or one field."""
    if not _EXCEEDS_LIMIT.search(sentence):
        return False
    mentions_prompt = _MENTIONS_PROMPT.search(sentence)
    if _MENTIONS_REPLY.search(sentence) and not mentions_prompt:
        return False
    if "WINDOW" in sentence:
        return True
    if _MENTIONS_FIELD.search(sentence) and not (mentions_prompt and "token" in sentence):
        return False
    return bool(_MENTIONS_TOKEN_COUNT.search(sentence))


def _compile_count_patterns(*patterns: str) -> tuple[re.Pattern[str], ...]:
    """Compile `patterns`, in which # is a count (not of bytes or characters) and ~ is filler before one."""
    count = r"(?<![\w.])(?<!\w-)(\d{1,12}k?)(?!\w|[.-]\d| ?(?:bytes|char|[kmg]i?b\b))"
    filler = r"(?: (?:is|of|was|only|just|about|at least|tokens?|length|size|count)\b|[ :=(]){0,8}"
    return tuple(re.compile(pattern.replace("#", count).replace("~", filler)) for pattern in patterns)


# Within each group, the most specific pattern comes first.
_COMPLETION_PATTERNS = _compile_count_patterns(
    r"\d ?\+ ?# ?>",
    r"# (?:tokens )?(?:(?:in|for) the (?:completion|output)|to generate)",
    r"(?:requested|and|\+) # (?:ALLOWANCE|(?:output|completion) tokens)",
    r"(?<!and )(?<!plus )(?<!\+ )ALLOWANCE(?: is too large)?~#",
    r"\d(?: tokens)?\)? (?:\+|and|plus) ALLOWANCE~#",
    r"(?<!and )(?:generation|completion|output) (?:length|tokens)~#",
)
_LIMIT_PATTERNS = _compile_count_patterns(
    r"\d ?\+ ?\d+ ?> ?#",
    r"# maximum WINDOW",
    r"WINDOW~\d+ exceeds (?:the )?(?:limit|maximum)~#",
    r"WINDOW~#",
    r"\d(?: tokens)?\)? ?> ?#",
    r"(?:limit|allowed|max|maximum)(?: input| prompt| message| total| for this model)*~#",
    r"(?:<=?|exceeds?|exceeded|(?:less|fewer|longer|more) than(?: or equal to)?|at most|up to) #",
    r"should be \[\d+, ?#",
    r"#[ -]token (?:WINDOW|limit)",
)
_TOTAL_PATTERNS = _compile_count_patterns(
    r"(?:a total of|sequence length of)~#", r"requested(?: about)? # tokens", r"requested: #"
)
_PROMPT_TOKEN_PATTERNS = _compile_count_patterns(
    r"# ?\+ ?\d+ ?>",
    r"n (?:prompt tokens|keep)~#",
    r"(?<!by )# (?:inputs? |prompt )?tokens",
    r"(?:tokens?|ALLOWANCE|WINDOW|length|prompt|input|too long)~#",
    r"(?:given|received|got|requested|contains|has)~#",
    r"# ?>",
)
_OTHER_UNITS = re.compile(r"\d ?(?:bytes|characters|chars)|(?:bytes|characters|chars)\W{1,3}\d")


def _find_counts(patterns: tuple[re.Pattern[str], ...], text: str) -> Iterator[int]:
    for pattern in patterns:
        for match in pattern.finditer(text):
            yield int(match[1].replace("k", "000"))


def _parse_token_counts(text: str) -> Overflow:
    has_other_units = _OTHER_UNITS.search(text) or _TOO_MANY_BYTES.search(text) or "request too large" in text
    if _TOO_MUCH_MEDIA.search(text) or (has_other_units and not re.search("token|WINDOW", text)):
        return Overflow()
    completion = next(_find_counts(_COMPLETION_PATTERNS, text), None)
    limit = next(filter(None, _find_counts(_LIMIT_PATTERNS, text)), None)
    prompt_counts = (
        count
        for count in _find_counts(_PROMPT_TOKEN_PATTERNS, text)
        if count and count not in (limit, completion)
    )
    totals = [*_find_counts(_TOTAL_PATTERNS, text), *(count + (completion or 0) for count in prompt_counts)]
    # A count below the limit cannot be the size of the rejected request.
    actual = next((total for total in totals if total >= (limit or 1)), None)
    return Overflow(limit, actual, completion)
