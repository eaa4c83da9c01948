"""Split text into words, and reduce the spellings that a reader takes for the same word to one.

The words are stored in the search index, so a change here needs a migration that empties the index.
"""

import re
import unicodedata
from functools import cache
from itertools import chain

# Thai, Lao, Myanmar, Khmer, kana, Han and Hangul. Korean has spaces, but joins particles to its words.
_UNSPACED_RANGES = (
    "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3005-\u3007\u3041-\u30fa\u30fc-\u30ff"
    "\u3400-\u9fff\uac00-\ud7a3\uf900-\ufaff\U00020000-\U000323af"
)
_UNSPACED_PATTERN = re.compile(f"[{_UNSPACED_RANGES}]")
_CONTRACTION = r"(?:'(?:s|t|d|m|re|ve|ll)\b)?"
_ASCII_WORD_PATTERN = re.compile(rf"[a-z0-9]+{_CONTRACTION}")

# In these ranges a combining mark is optional: accents, the vowel points of Hebrew, Arabic and Syriac,
# Ethiopic gemination, Vedic tones and variation selectors. Elsewhere it is a vowel or part of a letter.
_OPTIONAL_MARK_PATTERN = re.compile(
    "[\u0300-\u074f\u07eb-\u08ff\u0951-\u0954\u135d-\u135f\u180b-\u180f\u1ab0-\u1aff\u1cd0-\u1dff"
    "\u20d0-\u20ff\u2de0-\u2dff\ua66f-\ua69f\ufe00-\ufe2f\U000e0100-\U000e01ef]"
)
# The variants that depend on the adjacent letters. They are matched in folded text.
_CONTEXTUAL_REPLACEMENTS = (
    # A Devanagari nasal before a consonant of its own class may be written as an anusvara.
    (re.compile("(?:ङ्(?=[क-घ])|ञ्(?=[च-झ])|ण्(?=[ट-ढ])|न्(?=[त-ध])|म्(?=[प-भ]))"), "\u0902"),
    # An apostrophe is inside a word in Ukrainian and Belarusian, and stands for the geresh in Hebrew.
    (re.compile("'(?<=[\u0430-\u045f\u05d0-\u05ea]')(?=[\u0430-\u045f\u05d0-\u05ea])"), ""),
)
_GERSHAYIM_PATTERN = re.compile('"(?<=[\u05b0-\u05ea]")(?=[\u05d0-\u05ea]{1,3}\\b)')
_NUKTA_COMBINING_CLASS = 7
_ZERO_WIDTH_SPACE = "\u200b"  # The one format character that separates words.
_KATAKANA_OFFSET = 0x60

# The variants that Unicode's compatibility decomposition and case folding leave distinct.
_VARIANTS_BY_REPLACEMENT = {
    # Arabic tatweel, hamza and small vowel letters; Hebrew geresh and gershayim; the Hawaiian okina.
    "": "\u0640\u0621\u06e5\u06e6\u05f3\u05f4\u02bb",
    "'": "\u2018\u2019\u02bc",
    "ae": "æ",
    "oe": "œ",
    "d": "đð",
    "h": "ħ",
    "i": "ı",
    "l": "ł",
    "o": "ø",
    "\u0433": "\u0491",  # Cyrillic ghe with upturn
    "\u0627": "\u0671\u0672\u0673",  # Alef wasla, and alef with a wavy hamza
    "\u0643": "\u06a9\u06aa",  # Persian kaf
    "\u0647": "\u0629\u06c1\u06c3\u06d5",  # Teh marbuta, and the Urdu and Persian forms of heh
    "\u064a": "\u0649\u06cc\u06d2",  # Alef maksura, and the Persian and Urdu forms of yeh
    "\u05d5\u05d5": "\u05f0",  # Yiddish ligatures
    "\u05d5\u05d9": "\u05f1",
    "\u05d9\u05d9": "\u05f2",
    "\u0902": "\u0901",  # Devanagari candrabindu
    "\u09a4\u09cd": "\u09ce",  # Bengali khanda ta
    "\u0d23\u0d4d": "\u0d7a",  # Malayalam chillu letters, which older text spells with a joiner
    "\u0d28\u0d4d": "\u0d7b",
    "\u0d30\u0d4d": "\u0d7c",
    "\u0d32\u0d4d": "\u0d7d",
    "\u0d33\u0d4d": "\u0d7e",
}
_MAX_CACHED_CHARACTERS = 2**16


class _FoldingTable(dict[int, str]):
    """A `str.translate` table for decomposed text, which is filled on demand."""

    def __missing__(self, code_point: int) -> str:
        character = folded = chr(code_point)
        category = unicodedata.category(character)
        if (
            (category == "Cf" and character != _ZERO_WIDTH_SPACE)
            or (category in ("Mn", "Me") and _OPTIONAL_MARK_PATTERN.match(character))
            or unicodedata.combining(character) == _NUKTA_COMBINING_CLASS
        ):
            folded = ""
        elif category == "Nd":
            folded = str(unicodedata.decimal(character))
        elif "\u30a1" <= character <= "\u30f6":
            folded = chr(code_point - _KATAKANA_OFFSET)
        if len(self) < _MAX_CACHED_CHARACTERS:
            self[code_point] = folded
        return folded


_FOLDING_TABLE = _FoldingTable(
    (ord(variant), replacement)
    for replacement, variants in _VARIANTS_BY_REPLACEMENT.items()
    for variant in variants
)


@cache
def _compile_word_pattern() -> re.Pattern[str]:
    """Return the pattern of a word. `\\w` does not match combining marks, such as Indic vowels."""
    # Only these ranges have spaced scripts with marks, and scanning all of Unicode would take much longer.
    characters = map(chr, chain(range(0x780, 0x3000), range(0xA800, 0xAC00), range(0x10A00, 0x12000)))
    marks = "".join(character for character in characters if unicodedata.category(character)[0] == "M")
    letter = rf"[^\W_{_UNSPACED_RANGES}]"
    return re.compile(rf"[{_UNSPACED_RANGES}]+|{letter}(?:{letter}|[{marks}])*{_CONTRACTION}")


def restore_gershayim(text: str) -> str:
    """Replace the quotation marks that keyboards put inside Hebrew abbreviations, which would split them."""
    return text if text.isascii() else _GERSHAYIM_PATTERN.sub("\u05f4", text)


def extract_words(text: str) -> list[str]:
    """Return the words of `text`, each in its folded spelling. A run of an unspaced script is one word."""
    if text.isascii():
        return _ASCII_WORD_PATTERN.findall(text.lower())
    # Case folding would turn the Greek iota subscript into a letter.
    decomposed = unicodedata.normalize("NFKD", text).replace("\u0345", "")
    folded = decomposed.casefold().translate(_FOLDING_TABLE)
    for pattern, replacement in _CONTEXTUAL_REPLACEMENTS:
        folded = pattern.sub(replacement, folded)
    return _compile_word_pattern().findall(unicodedata.normalize("NFC", folded))


def is_unspaced(word: str) -> bool:
    """Return True if `word` is in a script that does not separate words with spaces."""
    return _UNSPACED_PATTERN.match(word) is not None
