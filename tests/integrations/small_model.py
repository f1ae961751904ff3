"""Runs examples/openai_refund.py against SmolLM2-135M-Instruct, served by llama.cpp.

    python -m tests.integrations.small_model FOLDER

The model is Hugging Face's, under Apache 2.0. Its weights are converted to GGUF in the folder.
"""

import asyncio
import json
import os
import runpy
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

import harness_replay as hr
from harness_replay.testing import Recording

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EXAMPLE = Path(__file__).parents[2] / "examples" / "openai_refund.py"
# The model's own template has no tools, and it calls one only after examples.
TEMPLATE = """\
{%- if tools %}<|im_start|>system
Call a tool with <tool_call>{"name": ..., "arguments": ...}</tool_call>. Tools: {{ tools | tojson }}<|im_end|>
{% for order in (3, 12) %}<|im_start|>user
Refund order {{ order }}<|im_end|>
<|im_start|>assistant
<tool_call>{"name": "refund", "arguments": {"order": {{ order }}{{ "}}" }}</tool_call><|im_end|>
{% endfor %}
{% endif %}
{%- for message in messages %}<|im_start|>{{ message.role }}
{{ message.content or "" }}
{%- for call in message.tool_calls or [] %}<tool_call>{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}</tool_call>
{%- endfor %}<|im_end|>
{% endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""  # noqa: E501


def convert(target):
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    import gguf
    import huggingface_hub
    import ml_dtypes  # noqa: F401 (It teaches numpy the weights' type.)
    import safetensors.numpy

    def fetch(name):
        return Path(huggingface_hub.hf_hub_download(MODEL, name))

    config, tokenizer = (
        json.loads(fetch(f"{n}.json").read_text()) for n in ("config", "tokenizer")
    )
    writer = gguf.GGUFWriter(target, "llama")
    writer.add_block_count(layers := config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    vocabulary, merges = tokenizer["model"]["vocab"], tokenizer["model"]["merges"]
    tokens = sorted(vocabulary, key=vocabulary.get)
    special = {token["content"] for token in tokenizer["added_tokens"]}
    kinds = gguf.TokenType
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([kinds.CONTROL if t in special else kinds.NORMAL for t in tokens])
    writer.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in merges])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
    writer.add_chat_template(TEMPLATE)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers)
    head_size = config["hidden_size"] // config["num_attention_heads"]
    for name, weights in safetensors.numpy.load_file(fetch("model.safetensors")).items():
        if "q_proj" in name or "k_proj" in name:
            # The two libraries pair up a head's dimensions differently for rotary positions.
            halves = weights.reshape(-1, 2, head_size // 2, weights.shape[1])
            weights = halves.swapaxes(1, 2).reshape(weights.shape)
        stored = weights.astype("float32" if weights.ndim == 1 else "float16")
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def wait_until_up(server, url):
    while server.poll() is None:
        try:
            return urllib.request.urlopen(f"{url}/health").close()
        except OSError:
            time.sleep(0.2)
    sys.exit("llama-server ended; its log is in the folder")


async def check(store, example):
    async with hr.connect(store) as harness:
        turns = (await harness.transcript("chat-1")).turns
        calls = [call async for call in harness.model_calls("chat-1")]
        recording = await Recording.capture(harness, "chat-1")
    states = [call.state for turn in turns for call in turn.tool_calls]
    print("tool calls:", states, "\ntokens:", [call.usage for call in calls])
    assert [turn.status for turn in turns] == ["done", "done"]
    assert "done" in states
    assert len(calls) == 4  # None is made again after an approval.
    async with example["AsyncOpenAI"]() as unused:
        print(await recording.rerun(example["make_agent"](unused, "small")))


def main(folder):
    if (program := shutil.which("llama-server")) is None:
        sys.exit("llama-server is not on PATH; install llama.cpp, as from conda-forge")
    if not (model := Path(folder, "model.gguf")).exists():
        convert(model.with_suffix(".part"))
        model.with_suffix(".part").rename(model)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    os.environ |= {"OPENAI_API_KEY": "unused", "OPENAI_BASE_URL": f"{url}/v1"}
    example = runpy.run_path(str(EXAMPLE))
    options = ["--host", "127.0.0.1", "--port", str(port), "--jinja", "--temp", "0"]
    options += ["--threads", "1", "--ctx-size", "2048", "--n-predict", "100"]
    with tempfile.TemporaryDirectory() as store, open(Path(folder, "server.log"), "w") as log:
        with subprocess.Popen([program, "-m", model, *options], stdout=log, stderr=log) as server:
            try:
                wait_until_up(server, url)
                for _ in range(2):
                    asyncio.run(example["main"](store, "small", None))
            finally:
                server.terminate()
        asyncio.run(check(store, example))


if __name__ == "__main__":
    main(sys.argv[1])
