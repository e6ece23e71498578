"""The two baselines of a full replay. Each reads tweets as JSON lines, and saves its count of on-topic posts in OUT.

    python benchmarks/baselines.py duckdb STREAM KEYWORDS OUT
    python benchmarks/baselines.py obvious STREAM MODEL OUT

duckdb: one query that parses, drops duplicates, matches and sums by window and account. It plays no policy.
obvious: Beam with one element per post, scikit-learn and gensim called per post, and CombinePerKey, with the same
model, policy and rules as Earshot. It writes no run directory, and also saves its seconds after start-up.
"""

import json
import sys
import time
from collections import defaultdict

import numpy as np

QUERY = r"""
WITH tweets AS (
    SELECT DISTINCT ON (id_str)
        epoch(strptime(created_at, '%a %b %d %H:%M:%S +0000 %Y'))::BIGINT // 100 AS slot,
        "user".id_str AS author,
        coalesce(retweeted_status."user".id_str, in_reply_to_user_id_str) AS target,
        regexp_matches(
            regexp_replace(lower(coalesce(retweeted_status.text, text)), 'https?://\S+|@\w+', ' ', 'g'), $pattern
        )::INT AS hit
    FROM read_json($stream, format = 'newline_delimited')
)
SELECT slot, account, count(*) AS messages, sum(own) AS own, sum(hit) AS hits
FROM (
    SELECT slot, author AS account, hit, hit AS own FROM tweets
    UNION ALL SELECT slot, target, hit, 0 FROM tweets WHERE target IS NOT NULL
)
GROUP BY ALL
"""


def duckdb(stream: str, keywords: str, out: str) -> None:
    import duckdb

    sums = duckdb.execute(QUERY, {"stream": stream, "pattern": rf"\b({keywords.replace(',', '|')})\b"}).fetchnumpy()
    with open(out, "w") as file:
        json.dump({"on_topic": int(sums["own"].sum())}, file)


class PerPost:
    """The stored model, put back into scikit-learn's and gensim's objects."""

    def __init__(self, path: str) -> None:
        from gensim.corpora import Dictionary
        from gensim.models import LdaModel
        from sklearn.feature_extraction.text import TfidfVectorizer
        from sklearn.svm import LinearSVC
        from Stemmer import Stemmer

        from transforms.classify.trained import load_model
        from transforms.classify.words import words_of

        model = load_model(path)
        classifier, contexts = model.classifier, model.contexts
        self.words_of, self.stemmer, self.stop_words = words_of, Stemmer("porter"), set(contexts.stop_words)
        self.tfidf = TfidfVectorizer(analyzer=list, sublinear_tf=True, vocabulary=classifier.words)
        self.tfidf.idf_ = classifier.idf
        self.svm = LinearSVC()
        self.svm.coef_, self.svm.intercept_ = classifier.weights.T.astype(float), classifier.intercepts
        self.svm.classes_ = classifier.classes_of("politics")
        self.terms = Dictionary([[term] for term in contexts.terms])
        self.lda = LdaModel(num_topics=contexts.dimensions, id2word=self.terms, alpha=contexts.prior, random_state=0)
        self.lda.expElogbeta = contexts.weights.T

    def __call__(self, text: str) -> tuple[bool, np.ndarray]:
        words = self.words_of(text)
        vector = self.tfidf.transform([words])
        stems = self.stemmer.stemWords([word for word in words if word not in self.stop_words])
        gamma = self.lda.inference([self.terms.doc2bow(stems)])[0][0]
        return bool(vector.nnz and self.svm.predict(vector)[0]), gamma / gamma.sum()


def obvious(stream: str, model: str, out: str) -> None:
    import builtins

    import apache_beam as beam
    from apache_beam.runners.portability.fn_api_runner import FnApiRunner

    from pipeline.allocation import tune_allocation
    from pipeline.config.rules import new_loop
    from pipeline.config.settings import Settings
    from policy_state.feedback import Observation
    from transforms.parse.records import parse_record
    from transforms.posts import KINDS, MICROSECONDS

    tune_allocation()
    settings = Settings.of(model=model, topic="politics", policy="hidden-linucb", k=100, window="100s")
    # Where the in-process workers find it without a copy: pickling it would be a cost that is not per post.
    builtins.per_post, listener = PerPost(model), new_loop(settings).listener

    def contributions(line: str):
        """Per (window, account): five counts of messages, five of those on topic, and the sum of LDA mixtures."""
        (post,) = parse_record(line.encode())
        on_topic, mixture = per_post(post.text)  # noqa: F821
        window, kind = post.time // MICROSECONDS // settings.rules.window_seconds, KINDS.index(post.kind)
        yield (window, post.author), np.hstack([np.eye(5)[kind], on_topic * np.eye(5)[kind], mixture])
        if post.target not in (None, post.author):
            yield (window, post.target), np.hstack([np.eye(5)[kind + 2], on_topic * np.eye(5)[kind + 2], 0 * mixture])

    def play(sums: list) -> None:
        windows, total = defaultdict(dict), 0.0
        for (window, account), row in sums:
            windows[window][account] = row
        for window in range(min(windows), max(windows) + 1):
            followed, rows = listener.choose(window).accounts, windows[window]
            heard = sorted(rows.keys() & set(followed))
            table = np.array([rows[account] for account in heard]).reshape(len(heard), 10 + listener.rules.dimensions)
            messages, on_topic = table[:, :5].astype(int), table[:, 5:10].astype(int)
            seen = Observation(
                window=window,
                followed=followed,
                heard=heard,
                rewards=np.tanh(on_topic @ listener.rules.weights),
                messages=messages,
                on_topic=on_topic,
                contexts=table[:, 10:] / np.maximum(messages[:, :3].sum(axis=1, keepdims=True), 1),
                active=[account for account, row in rows.items() if row[:3].any()],
            )
            listener.observe(seen)
            total += seen.rewards.sum()
        on_topic_posts = int(sum(row[5:8].sum() for _, row in sums))
        with open(out, "w") as file:
            json.dump({"reward": total, "on_topic": on_topic_posts, "seconds": time.monotonic() - began}, file)

    began = time.monotonic()
    with beam.Pipeline(FnApiRunner()) as pipeline:
        pairs = pipeline | beam.io.ReadFromText(stream) | beam.FlatMap(contributions)
        _ = pairs | beam.CombinePerKey(sum) | beam.combiners.ToList() | beam.Map(play)


if __name__ == "__main__":
    {"duckdb": duckdb, "obvious": obvious}[sys.argv[1]](*sys.argv[2:])
