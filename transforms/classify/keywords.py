"""A topic as words and phrases to look for, and others that rule a message out."""

import re
import unicodedata
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import regex

from policy_state.arrays import Floats, Ints
from policy_state.errors import EarshotError
from transforms.classify.spec import TopicSpec, digest, naming_topic
from transforms.classify.spelling import BREAK, INVISIBLE, LETTER, Spelling, clue_in
from transforms.classify.words import fold
from transforms.parse.lists import ListFile, keyword_entries

MAX_KEYWORDS = 2000
MAX_KEYWORD_LENGTH = 200

_WORTH_SIEVING = 150  # texts; Arrow compiles the sieve anew for each batch
_QUOTES = "\"'\u201c\u201d\u2018\u2019"
_AROUND_A_TERM = _QUOTES + " \u201e\u00ab\u00bb"
# A minus before a digit, as in "at -5", is no operator.
_OPERATOR = re.compile(r" ((?:AND )?-(?=[^\s\d-])|(?:AND NOT|AND|NOT)(?= ))")
# What a search engine would understand, but a post would have to say letter for letter, outside quotes.
_FOREIGN_SYNTAX = {
    r"""(?ix) (^|[\s(]) -? ( from | to | is | has | lang(uage)? | filter | (in|ex)clude | since | until | before | after
        | near | within | geocode | place\w* | point_radius | (all)?in(title|text|url) | url | title | author | user
        | subreddit | mentions | list | source | country | context | entity | tag | \w+_(id|of|time|count) | min_\w+
        ) : \S | \s -? (site|domain) : \S""": "has an operator of a platform's search. Leave that out",
    r"(?i:\b(o?near|w|pre|adj|same)/\d+\w?\b)|[a-z*] (O?NEAR|AROUND|ADJ)[\d() ]|\w~\d*(\s|$)": (
        "has a proximity operator. Write AND for words that must both occur"
    ),
    r"^(NOT|OR|AND)\s+[a-z]|\s(OR|NOT)$|&&|(^|\s)[+!][^\W\d]|[^\W\d]\^\d": (
        "has an operator that Earshot lacks. Write one as in: flood AND warning NOT pub, or -pub"
    ),
    r"\\[bwdsW]|\w\.[*+]|\.\*\w|^\^\w|[a-z]\?[a-z]+$|\w\[[\w-]+\]|^/\w.*/i?$|^%\w|[a-z]%$": (
        "looks like a pattern. The only wildcard is *, as in flood*"
    ),
    r"^-?(\[\s.*|.*\w\s+\]|[(\[{]\w[^)\]}]*|[^(\[{]*\w[)\]}]|\(\s*\w[^()]*\)|\{.*\}|<\w.*>)$": (
        "is in brackets, which group nothing here. Leave them out"
    ),
    r"\w\s*[\uff0c\u3001\u060c\uff1b\u061b]\s*\w": "looks like several keywords. Separate them by commas",
}
# Group 1 is the host, or the ending in *.gov, and group 2 the path.
_DOMAIN = regex.compile(
    r"(?:site:|domain:|https?://)?(?:www\.)?(?|\*?\.([a-z][\w.-]*)|((?:[\w-]+\.)+[a-z]{2,}))(/[^\s*]*)?"
)
_IS_LETTER = regex.compile(LETTER, regex.V1)
_LOOSE_JOINT = regex.compile(r"(?<=[\w*])[ _-]+(?=[\w*])|(?<=[^\W\d])(?=\d)|(?<=\d)(?=[^\W\d])")
_LONGEST_WILDCARD = 40  # letters; the bound keeps matching linear in the length of the text


@dataclass(frozen=True)
class Keyword:
    """A keyword as it was typed: all of `wanted` must occur in a message, and none of `unwanted`."""

    name: str  # in lower case, but for its operators
    wanted: tuple[str, ...]
    unwanted: tuple[str, ...]
    excludes: bool  # a message that matches it is off topic, whatever else it matches


def parse_keyword(typed: str) -> Keyword:
    """Understand one keyword, or say why it would not do what the user means."""
    if len(typed) > MAX_KEYWORD_LENGTH:
        raise EarshotError(f"The keyword {typed[:40]!r}... is over {MAX_KEYWORD_LENGTH} characters long.")
    bare = _visible(typed).strip(_QUOTES)
    if re.match(r"[-*\u2022]\s", bare):
        raise EarshotError(f"{typed!r} looks like an item of a list. Drop the bullet, or write -word to exclude.")
    if re.search(r"\sOR\s|[;\t|]\s{0,9}\w|\w[\"\u201d]\s{1,9}[\"\u201c]\w", bare):
        raise EarshotError(f"{typed!r} looks like several keywords. Separate them by commas.")
    if re.search(r"^[\[{(].*(?:[\"']| AND | NOT ).*[\]})]$|\sAND$", bare):
        raise EarshotError(f"{typed!r} is not a keyword. Write one as in: flood AND warning NOT pub, or -pub.")

    body = " ".join(bare.removeprefix("-").strip(_QUOTES).split())
    parts = ["AND", *_OPERATOR.split(body)]
    wanted: list[str] = []
    unwanted: list[str] = []
    for operator, term in zip(parts[::2], parts[1::2], strict=True):
        (wanted if operator == "AND" else unwanted).append(_checked(fold(term.strip(_AROUND_A_TERM)), typed))
    name = " ".join(word if f" {word} " in body and word in ("AND", "NOT") else fold(word) for word in body.split())
    return Keyword(name, tuple(wanted), tuple(unwanted), excludes=bare.startswith("-"))


def check_new_keyword(typed: str, in_use: Collection[str] = ()) -> None:
    """Also refuse a search engine's syntax, unless the keyword is one that a study already uses."""
    parse_keyword(typed)
    bare = _visible(typed)
    if typed in in_use or _DOMAIN.fullmatch(bare.strip(_QUOTES).lower().removeprefix("-")):
        return
    for pattern, fault in _FOREIGN_SYNTAX.items():
        if re.search(pattern, re.sub(r'"[^"]*"|\u201c[^\u201d]*\u201d', "x", bare)):
            raise EarshotError(f"{typed!r} {fault}. To look for just these characters, put them in double quotes.")


def _visible(typed: str) -> str:
    """Joiners and emoji selectors stay in the name, on which the fingerprints of stored studies depend."""
    return str(INVISIBLE.sub(lambda c: c[0] if c[0].isprintable() or c[0] in "\u200c\u200d" else "", typed)).strip()


def _checked(term: str, typed: str) -> str:
    if not INVISIBLE.sub("", term).strip("* ") or any(unicodedata.category(c) in ("Cc", "Cs") for c in term):
        raise EarshotError(f"The keyword {typed!r} is empty or holds an invisible character. Type it again.")
    if re.search(r"[@\uff20]\w|https?://", term) and not _DOMAIN.fullmatch(term):
        raise EarshotError(
            f"The keyword {typed!r} can never match: @mentions and links are taken out of the text first. "
            "List an account among the seeds, and give a link by its domain, as in example.org."
        )
    if re.match(r"(?:from|to|is|has|lang|filter|since|until|url|intitle):\S", term):
        raise EarshotError(f"The keyword {typed!r} is an operator of a platform's search, and would match nothing.")
    return term


class _Term:
    """One word, phrase or domain, ready to be looked for."""

    def __init__(self, term: str, spelling: Spelling) -> None:
        self._loose = spelling.loose
        self._phrase = " ".join(spelling.plain(term.replace("\u200c", " ") if self._loose else term).split())
        self.link = None
        if domain := _DOMAIN.fullmatch(self._phrase):
            host, path = domain[1], (domain[2] or "").rstrip("/")
            self._phrase = "." * self._phrase.startswith(("*", ".")) + host + path
            self.link = re.compile(rf"(?:[\w-]{{1,63}}\.){{0,8}}{re.escape(host + path)}(?!\.?[\w-])", re.IGNORECASE)
        self.clue = clue_in(_LOOSE_JOINT.sub(" ", self._phrase) if self._loose else self._phrase)
        self.example = self._phrase.replace("*", "qq")

    @cached_property
    def _pattern(self) -> "regex.Pattern[str]":
        phrase, gap = self._phrase, r"\s++"
        if self._loose and "*" in phrase.strip("*"):
            gap = r"[\s_-]++"  # only a gap can tell where the * ends
        elif self._loose and not self.link:
            phrase, gap = _LOOSE_JOINT.sub(" ", phrase), r"[\s_-]*+"
        # A boundary means something only beside a letter: `c++`, `#tag` and `vaccin*` bring their own.
        before = f"(?<!{LETTER})" if _IS_LETTER.match(phrase[:1]) else ""
        after = f"(?!{LETTER})" if _IS_LETTER.match(phrase[-1:]) else ""
        *words, last = re.sub(r"^\*+(?=\S)|(?<=\S)\*+$", "", phrase).split(" ")
        pattern = "".join(_word_pattern(word, gap) for word in words) + _word_pattern(last, after)
        return regex.compile(before + pattern, regex.V1)

    def occurs(self, prose: str, links: list[str]) -> bool:
        if self.clue in prose and self._pattern.search(prose):
            return True
        return self.link is not None and any(map(self.link.match, links))


def _word_pattern(word: str, end: str) -> str:
    """A word and what must follow it. A * takes the fewest letters that will do, and never reconsiders."""
    if word == "*":
        return rf"\w{{1,{_LONGEST_WILDCARD}}}+{end}"
    parts: list[str] = [regex.escape(part) for part in re.split(r"\*+", word)]
    parts[-1] += end
    return parts[0] + "".join(rf"(?>[\w*]{{0,{_LONGEST_WILDCARD}}}?{part})" for part in parts[1:])


def _around_links(term: str, spelling: Spelling) -> list[str]:
    """Links are taken out of a message's prose, so `amazon.com deals` can only mean the domain and the word."""
    prose, links = spelling.read(term)
    if not links or _DOMAIN.fullmatch(term):
        return [term]
    words = prose.partition(BREAK)[0].strip()
    return [*(link.rstrip("*") for link in links), *([words] if words.strip("*") else [])]


class _Matcher:
    """One keyword, ready to be looked for."""

    def __init__(self, keyword: Keyword, spelling: Spelling) -> None:
        self.name = keyword.name
        self._wanted = [_Term(part, spelling) for term in keyword.wanted for part in _around_links(term, spelling)]
        self._unwanted = [_Term(term, spelling) for term in keyword.unwanted]
        self.clue = max((term.clue for term in self._wanted), key=len)
        self.reads_links = any(term.link for term in self._wanted)
        self.example = BREAK.join(term.example for term in self._wanted)

    def matches(self, prose: str, links: list[str]) -> bool:
        for term in self._wanted:
            if not term.occurs(prose, links):
                return False
        return not (self._unwanted and any(term.occurs(prose, links) for term in self._unwanted))


class Keywords:
    """Finds which keywords each text matches. Its score is 1 for any, and minus infinity for none."""

    threshold = 1.0

    def __init__(self, keywords: Iterable[str | Keyword], *, loose: bool = False, check: bool = True) -> None:
        parsed = {parse_keyword(keyword) if isinstance(keyword, str) else keyword for keyword in keywords}
        entries = sorted(parsed, key=lambda keyword: keyword.name)
        names = [[entry.name for entry in entries if entry.excludes == side] for side in (False, True)]
        self.fingerprint = digest("loose keywords" if loose else "keywords", *names[0], "-", *names[1])
        self.keywords = list(dict.fromkeys(keyword for entry in entries for keyword in _tags_apart(entry)))
        if not names[0]:
            raise EarshotError("The keywords name nothing to look for. Add one without a leading '-'.")
        if len(self.keywords) > MAX_KEYWORDS:
            raise EarshotError(f"There are {len(self.keywords):,} keywords, and the limit is {MAX_KEYWORDS:,}.")

        self.loose = loose
        self._spelling = Spelling(loose=loose)
        self._wanted = [_Matcher(keyword, self._spelling) for keyword in self.keywords if not keyword.excludes]
        self._unwanted = [_Matcher(keyword, self._spelling) for keyword in self.keywords if keyword.excludes]
        self.names = [matcher.name for matcher in self._wanted]
        self._has_domains = any(matcher.reads_links for matcher in self._wanted)
        if check:
            self._refuse_hopeless()

    def scores(self, texts: pa.Array) -> Floats:
        _, bounds, places = self._search(texts, exclude=True)
        return np.where(np.diff(bounds), self.threshold, -np.inf)[places]

    def matched(self, texts: pa.Array, *, exclude: bool = True) -> pa.ListArray:
        """The names of the keywords that each text matches. Unless `exclude` is off, an excluded text has none."""
        names, bounds, places = self._search(texts, exclude)
        return pa.ListArray.from_arrays(pa.array(bounds, pa.int32()), pa.array(names, pa.string())).take(places)

    def widened(self, *, loose: bool = False, apart: bool = False, inside: bool = False) -> "Keywords":
        """Keywords that match more, for finding near misses: `loose`ly, by any one term, or `inside` longer words."""
        wanted = [keyword for keyword in self.keywords if not keyword.excludes]
        star = "*" * inside
        if apart:
            terms = sorted({term for keyword in wanted for term in keyword.wanted})[:MAX_KEYWORDS]
            wanted = [Keyword(term, (f"{star}{term}{star}",), (), excludes=False) for term in terms]
        return Keywords(wanted, loose=self.loose or loose, check=False)

    def _search(self, texts: pa.Array, exclude: bool) -> tuple[list[str], list[int], Ints]:
        """Some lists of names laid end to end, their bounds, and for each text the place of its list among them."""
        rows = np.arange(len(texts))
        if len(texts) >= _WORTH_SIEVING:
            # Arrow's regular expressions are fast, but know neither normalisation nor words beyond ASCII.
            rows = pc.indices_nonzero(pc.match_substring_regex(texts, self._sieve)).to_numpy()
        candidates = texts.take(rows).dictionary_encode()  # reposts repeat their texts
        names: list[str] = []
        bounds = [0]
        for text in candidates.dictionary.to_pylist():
            names += self._names_in(text, exclude)
            bounds.append(len(names))
        places = np.full(len(texts), len(candidates.dictionary))
        places[rows] = candidates.indices.to_numpy()
        return names, [*bounds, len(names)], places

    @cached_property
    def _sieve(self) -> str:
        return self._spelling.sieve(matcher.clue for matcher in self._wanted)

    def _names_in(self, text: str, exclude: bool) -> list[str]:
        prose, links = self._spelling.read(text)
        everything = prose + " ".join(links).lower() if self._has_domains else prose
        names = []
        for matcher in self._wanted:
            if matcher.clue in everything and matcher.matches(prose, links):
                names.append(matcher.name)
        return [] if names and exclude and self._unwanted and self._excluding(prose, links) else names

    def _excluding(self, prose: str, links: list[str]) -> str | None:
        for matcher in self._unwanted:
            if matcher.matches(prose, links):
                return matcher.name
        return None

    def _refuse_hopeless(self) -> None:
        """A keyword is hopeless if even a message that says just that would not match it."""
        for keyword, matcher in zip((each for each in self.keywords if not each.excludes), self._wanted, strict=True):
            if not matcher.example.strip(BREAK):
                raise EarshotError(f"The keyword {matcher.name!r} is only accents, which --match loose ignores.")
            if keyword.unwanted and not matcher.matches(matcher.example, []):
                raise EarshotError(f"The keyword {matcher.name!r} can never match: it rules out what it asks for.")
            if other := self._excluding(matcher.example, []):
                raise EarshotError(f"The keyword {matcher.name!r} can never match, because -{other} rules it out.")


def _tags_apart(keyword: Keyword) -> list[Keyword]:
    """`#storm #gale` is two keywords, as people list tags."""
    tags = keyword.name.split()
    if len(tags) > 1 and all(re.match("[#\uff03].", tag) for tag in tags):
        return [Keyword(tag, (tag,), (), keyword.excludes) for tag in tags]
    return [keyword]


def check_new_keywords(spec: TopicSpec, earlier: TopicSpec | None = None) -> None:
    """Refuse what a user gives now and could never match. The keywords of a study's `earlier` topic may stay."""
    old = [earlier, *earlier.topics.values()] if earlier else []
    check = partial(check_new_keyword, in_use={keyword for each in old for keyword in each.keywords})
    for name, each in [("", spec), *spec.topics.items()]:
        with naming_topic(name):
            for keyword in each.keywords:
                check(keyword)
            if each.keywords_file:
                read_keywords(each.keywords_file, check)


def read_keywords(path: str, check: Callable[[str], object] = parse_keyword) -> list[str]:
    """The keywords in a list, a table with a header, or JSON, each as it could be given to --keywords."""
    return list(_keywords_in(ListFile.read(path, "keyword", 2), check))


@lru_cache(maxsize=4)
def _keywords_in(file: ListFile, check: Callable[[str], object]) -> tuple[str, ...]:
    keywords: dict[str, None] = {}
    for line, keyword in keyword_entries(file):
        try:
            check(keyword)
            keywords[keyword] = None
        except EarshotError as error:
            raise file.error(line, str(error)) from None
        if len(keywords) > MAX_KEYWORDS:
            raise file.error(line, f"the limit is {MAX_KEYWORDS:,} keywords.")
    if not keywords:
        raise EarshotError(f"{file.name} holds no keywords. Write one a line.")
    return tuple(keywords)
