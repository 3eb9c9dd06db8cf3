"""examples/search.py, against sentence-transformers."""

import runpy
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from sentence_transformers import CrossEncoder, SentenceTransformer

from tests.tiny import SENTENCES


def test_documents_become_chunks_vectors_matches_and_a_ranking(spark, encoder, tmp_path, monkeypatch):
    embedder, reranker = str(encoder("bert", "embedding")), str(encoder("bert", "sequence", ["relevance"]))
    documents = [" ".join(SENTENCES[:3]), None, " ".join(SENTENCES[3:6]), ""]
    pq.write_table(pa.table({"id": range(4), "text": documents}), tmp_path / "in.parquet")
    question = "Who wrote?"
    flags = ["--embedder", embedder, "--reranker", reranker, "--chunk-tokens=24", "--candidates=3", "--matches=2"]
    monkeypatch.setattr(sys, "argv", ["search.py", f"{tmp_path}/in.parquet", f"{tmp_path}/out", question, *flags])
    runpy.run_path(str(Path(__file__).parents[1] / "examples" / "search.py"))

    index = pq.read_table(tmp_path / "out" / "index").to_pylist()
    chunks = [chunk["text"] for row in index for chunk in row["chunks"] or []]
    assert len(index) == 4 < len(chunks)
    asked, *vectors = SentenceTransformer(embedder, device="cpu").encode([question, *chunks], normalize_embeddings=True)
    nearest = [chunks[i] for i in np.argsort(-np.dot(vectors, asked))[:3]]
    expected = CrossEncoder(reranker, device="cpu").rank(question, nearest, top_k=2)
    matches = pq.read_table(tmp_path / "out" / "matches").sort_by("rank").to_pylist()
    assert [match["text"] for match in matches] == [nearest[hit["corpus_id"]] for hit in expected]
    np.testing.assert_allclose([match["score"] for match in matches], [hit["score"] for hit in expected], atol=1e-4)
    assert all(documents[match["id"]][match["start"] : match["end"]] == match["text"] for match in matches)
