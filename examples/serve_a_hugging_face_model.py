"""Serves a Hugging Face model as a CUDA graph, beside a loop that fine-tunes a copy of it.

It needs PyTorch, transformers, accelerate and a GPU with 6 GiB free:

    python examples/serve_a_hugging_face_model.py [MODEL]

MODEL is a folder or a name on the Hub, of a causal language model up to GPT-2's size. Without it,
a small one is made from a config, and nothing is downloaded.
"""

import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch
from transformers import AutoModelForCausalLM, GPT2Config

import gpustream

TOKENS, STEPS = 32, 20


def load(path: str, device: gpustream.VirtualDevice) -> torch.nn.Module:
    # transformers loads in threads of its own, which only a default device pays for.
    with device.use(default=True):
        model: torch.nn.Module = AutoModelForCausalLM.from_pretrained(
            path,
            device_map="cuda",
            use_kernels=False,  # or it downloads kernels from the Hub
        )
    return model


def as_graph(
    model: torch.nn.Module, device: gpustream.VirtualDevice
) -> Callable[[torch.Tensor], torch.Tensor]:
    """A function from a request's tokens to the next token's scores, for one thread at a time."""
    graph = torch.cuda.CUDAGraph()
    with device.use(), torch.no_grad():
        tokens = torch.zeros(1, TOKENS, dtype=torch.long, device="cuda")
        for _ in range(3):  # loads the kernels, which a capture cannot
            model(tokens, use_cache=False)
        # On the device's own stream: a graph keeps the priority that it was captured at.
        with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
            scores: torch.Tensor = model(tokens, use_cache=False).logits[0, -1]

    def answer(request: torch.Tensor) -> torch.Tensor:
        with device.use(), device.urgent():
            tokens.copy_(request)
            graph.replay()
            return scores.cpu()  # waits for this device's stream alone

    return answer


def fine_tune(model: torch.nn.Module, device: gpustream.VirtualDevice) -> list[float]:
    losses = []
    with device.use(), gpustream.pace_layers(model, device):
        optimizer = torch.optim.AdamW(model.train().parameters(), lr=1e-4)
        text = torch.randint(1000, (4, 2 * TOKENS)).cuda()
        for _ in range(STEPS):
            optimizer.zero_grad()
            loss = model(text, labels=text).loss
            loss.backward()
            optimizer.step()
            losses.append(loss.detach())
        print(f"tune: {torch.cuda.max_memory_allocated() >> 20} MiB at most")
        return torch.stack(losses).tolist()


def run(path: str) -> None:
    gpustream.interop.torch.install()  # before PyTorch starts CUDA
    slices = [gpustream.Slice("1GiB", priority="high"), gpustream.Slice("4GiB")]
    with gpustream.Runtime(slices) as runtime, ThreadPoolExecutor(1) as pool:
        serve, tune = runtime.devices
        served = load(path, serve)  # a graph does not keep its weights alive
        answer = as_graph(served, serve)  # a capture waits for the whole GPU, so it comes first

        request = torch.randint(1000, (1, TOKENS))
        with torch.no_grad():
            expected = AutoModelForCausalLM.from_pretrained(path)(request).logits[0, -1]
        job, latencies_ms = pool.submit(fine_tune, load(path, tune), tune), []
        while not job.done():
            start = time.perf_counter()
            scores = answer(request)
            latencies_ms.append((time.perf_counter() - start) * 1e3)
            torch.testing.assert_close(scores, expected, atol=1e-2, rtol=1e-3)
            time.sleep(0.002)

        losses = job.result()
        print(f"tune: loss {losses[0]:.3f} to {losses[-1]:.3f}")
        p50, p99 = torch.tensor(latencies_ms).quantile(torch.tensor([0.5, 0.99])).tolist()
        print(f"serve: {len(latencies_ms)} requests meanwhile, p50 {p50:.2f} ms, p99 {p99:.2f} ms")
        print(f"serve: {serve.memory_stats()['in_use_bytes'] >> 20} MiB, with the graph")
        uncapped_bytes = gpustream.interop.torch.uncapped_memory_stats()["peak_in_use_bytes"]
        print(f"outside the caps: {uncapped_bytes >> 20} MiB")


def main() -> None:
    if len(sys.argv) > 1:
        return run(sys.argv[1])
    with tempfile.TemporaryDirectory() as folder:
        config = GPT2Config(n_layer=2, n_embd=128, n_head=2)
        AutoModelForCausalLM.from_config(config).save_pretrained(folder)
        return run(folder)


if __name__ == "__main__":
    main()
