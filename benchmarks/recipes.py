"""Each task as users run it today: a transformers 4 pipeline, or sentence-transformers.

These are the references for agreement and, inside a plain pandas UDF, the peer called the recipe.
"""

from functools import cache

from benchmarks.cases import CASES, TOPICS

SCHEMAS = {
    "classification_udf": "struct<label string, score float>",
    "zero_shot_udf": "struct<label string, score float>",
    "ner_udf": "array<struct<word string, entity_group string, score float, start int, end int>>",
    "question_answering_udf": "struct<answer string, score float, start int, end int>",
    "embedding_udf": "array<float>",
    "rerank_udf": "float",
    "translation_udf": "string",
    "summarization_udf": "string",
    "generation_udf": "string",
}


@cache
def recipe(name, **loading):
    """A function from a batch size and lists of texts to results, shaped as ours are."""
    import transformers

    transformers.logging.set_verbosity_error()
    case = CASES[name]

    def pipeline(task, **keywords):
        return transformers.pipeline(task, case.model, device="cpu", **loading, **keywords)

    match case.factory:
        case "classification_udf":
            pipe = pipeline("text-classification", truncation=True)
            return lambda size, texts: pipe(texts, batch_size=size)
        case "ner_udf":
            pipe = pipeline("ner", aggregation_strategy="first")
            return lambda size, texts: [
                [entity | {"score": float(entity["score"])} for entity in row] for row in pipe(texts, batch_size=size)
            ]
        case "zero_shot_udf":
            pipe = pipeline("zero-shot-classification")
            return lambda size, texts: [
                {"label": row["labels"][0], "score": row["scores"][0]} for row in pipe(texts, TOPICS, batch_size=size)
            ]
        case "question_answering_udf":
            pipe = pipeline("question-answering")

            def answer(size, questions, contexts):
                answers = pipe(question=questions, context=contexts, batch_size=size)
                return answers if isinstance(answers, list) else [answers]

            return answer
        case "translation_udf":
            return _generating(
                pipeline("translation_en_to_fr"),
                max_new_tokens=299,
                early_stopping=case.keywords.get("early_stopping", True),
            )
        case "summarization_udf":
            pipe = pipeline("summarization")
            pipe.tokenizer.model_max_length = min(pipe.tokenizer.model_max_length, 1024)  # BART's declares none.
            # The pipeline's own default of 256 new tokens would win over the model's limit.
            return _generating(
                pipe,
                truncation=True,
                max_new_tokens=pipe.model.config.task_specific_params["summarization"]["max_length"] - 1,
            )
        case "generation_udf" if name == "flan":
            return _generating(pipeline("text2text-generation"), num_beams=1, **case.keywords)
        case "generation_udf":
            pipe = pipeline("text-generation")
            pipe.tokenizer.pad_token, pipe.tokenizer.padding_side = pipe.tokenizer.eos_token, "left"
            return _generating(pipe, do_sample=False, return_full_text=False, **case.keywords)
    import sentence_transformers

    if case.factory == "rerank_udf":
        ranker = sentence_transformers.CrossEncoder(case.model, device="cpu")
        return lambda size, *pair: ranker.predict(list(zip(*pair, strict=True)), batch_size=size).tolist()
    embedder = sentence_transformers.SentenceTransformer(case.model, device="cpu")
    return lambda size, texts: list(embedder.encode(texts, batch_size=size))


def _generating(pipe, **keywords):
    # The tokenizer's own setting, which `generate` followed by `decode` would apply.
    keywords["clean_up_tokenization_spaces"] = pipe.tokenizer.clean_up_tokenization_spaces

    def run(size, texts):
        if pipe.tokenizer.chat_template:
            texts = [[{"role": "user", "content": text}] for text in texts]
        rows = (row[0] if isinstance(row, list) else row for row in pipe(texts, batch_size=size, **keywords))
        return [next(iter(row.values())) for row in rows]

    return run
