"""Hand-tuned ways to run a chat model behind a shared instruction: CTranslate2, and llama.cpp's server."""

import json
import os
import socket
import subprocess
import time
from contextlib import contextmanager
from functools import cache
from http.client import HTTPConnection
from itertools import takewhile

import numpy as np

from benchmarks.cases import CASES
from benchmarks.experts import FOLDER

SIZES = (8, 16, 32)
"""The rows in a batch, or the server's slots, to choose among."""
_LAYER_NAMES = {
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    **{f"self_attn.{name}_proj": f"attn_{name}" for name in "qkv"},
    "self_attn.o_proj": "attn_output",
    **{f"mlp.{name}_proj": f"ffn_{name}" for name in ("gate", "up", "down")},
}


@cache
def _tokenizer(name):
    import transformers

    return transformers.AutoTokenizer.from_pretrained(CASES[name].model)


def _prompts(name, texts):
    conversations = [[{"role": "user", "content": text}] for text in texts]
    return _tokenizer(name).apply_chat_template(conversations, add_generation_prompt=True, return_dict=False)


@cache
def static_prompt(name, compute_type):
    """A function from the rows in a batch and a list of texts to answers. The driver's first call converts."""
    import ctranslate2

    case, tokenizer, folder = CASES[name], _tokenizer(name), FOLDER / name
    if not folder.exists():
        ctranslate2.converters.TransformersConverter(case.model).convert(str(folder), quantization="float32")
    generator = ctranslate2.Generator(str(folder), compute_type=compute_type, intra_threads=1)

    def run(size, texts):
        prompts = list(map(tokenizer.convert_ids_to_tokens, _prompts(name, texts)))
        shared = [same[0] for same in takewhile(lambda same: len(set(same)) == 1, zip(*prompts, strict=False))][:-1]
        results = generator.generate_batch(
            [prompt[len(shared) :] for prompt in prompts],
            static_prompt=shared,
            max_batch_size=size,
            max_length=case.keywords["max_new_tokens"],
            include_prompt_in_result=False,
        )
        return tokenizer.batch_decode([result.sequences_ids[0] for result in results], skip_special_tokens=True)

    return run


@contextmanager
def llama_server(name, kind, slots):
    """Gives the port of a server on one core. Each of its slots keeps the instruction from one row to the next."""
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    flags = f"--host 127.0.0.1 --port {port} --offline --threads 1 --parallel {slots} --ctx-size {slots * 512}"
    command = ["llama-server", "--model", _gguf(name, kind), *flags.split(), "--cache-ram", "0", "--log-disable"]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL, env=os.environ | {"MKL_NUM_THREADS": "1"}) as server:
        try:
            while not _is_ready(port):
                assert server.poll() is None, "llama-server has stopped"
                time.sleep(0.2)
            yield port
        finally:
            server.terminate()


def ask(name, port, texts):
    limit = CASES[name].keywords["max_new_tokens"]
    body = {"prompt": _prompts(name, texts), "n_predict": limit, "samplers": ["top_k"], "top_k": 1}
    connection = HTTPConnection("127.0.0.1", port)
    connection.request("POST", "/completion", json.dumps(body))
    answers = json.load(connection.getresponse())
    return [answer["content"] for answer in (answers if isinstance(answers, list) else [answers])]


def _is_ready(port):
    connection = HTTPConnection("127.0.0.1", port)
    try:
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    except ConnectionError:
        return False


def _gguf(name, kind):
    exact, wanted = FOLDER / f"{name}-F32.gguf", FOLDER / f"{name}-{kind}.gguf"
    if not exact.exists():
        _write_llama(name, exact)
    if not wanted.exists():
        subprocess.run(["llama-quantize", exact, wanted, kind], check=True, capture_output=True)
    return wanted


def _write_llama(name, file):
    """For a Llama with tied embeddings and a byte-level vocabulary, as SmolLM2 is."""
    import gguf
    import transformers

    model, tokenizer = transformers.AutoModel.from_pretrained(CASES[name].model, dtype="float32"), _tokenizer(name)
    config, writer = model.config, gguf.GGUFWriter(file, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_theta)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokenizer.convert_ids_to_tokens(range(config.vocab_size)))
    writer.add_token_merges(list(map(" ".join, json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"])))
    writer.add_eos_token_id(tokenizer.eos_token_id)
    weights = {key.removesuffix(".weight"): value.numpy() for key, value in model.state_dict().items()}
    writer.add_tensor("token_embd.weight", weights["embed_tokens"])
    writer.add_tensor("output_norm.weight", weights["norm"])
    for layer in range(config.num_hidden_layers):
        for theirs, own in _LAYER_NAMES.items():
            weight = weights[f"layers.{layer}.{theirs}"]
            if own in ("attn_q", "attn_k"):  # llama.cpp turns neighbouring channels, and transformers a head's halves.
                halves = weight.reshape(-1, 2, config.head_dim // 2, config.hidden_size)
                weight = np.ascontiguousarray(halves.swapaxes(1, 2)).reshape(weight.shape)
            writer.add_tensor(f"blk.{layer}.{own}.weight", weight)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
