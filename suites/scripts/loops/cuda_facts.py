"""Asserts what CUDA does, so that a real GPU and a pretend one can be held to the same facts."""

import copy
import io
import os
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import safetensors.torch
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.utils.checkpoint import checkpoint

rank = int(os.environ.get("LOCAL_RANK", 0))
torch.cuda.set_device(rank)
gpu, cpu = torch.device("cuda", rank), torch.device("cpu")


def refuses(call, words):
    try:
        call()
    except (RuntimeError, TypeError, AssertionError) as error:
        return words in str(error)
    return False


def reloaded(value, **options):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), **options)


def places():
    x, layer = torch.ones(3, device="cuda"), nn.Linear(3, 3).to(rank)
    packed = nn.utils.rnn.pack_padded_sequence(x.view(3, 1, 1), [3])
    layer(x).sum().backward()
    with torch.device("cuda"):
        by_default = torch.ones(1)
    in_a_thread = ThreadPoolExecutor().submit(torch.ones, 1, device=gpu).result()
    there = [layer(x), layer.weight.grad, x + torch.tensor(1.0), x[torch.tensor([0])], x.max(0).values]
    there += [copy.deepcopy(x), x.new_zeros(1), torch.ones(1).type_as(x), by_default, in_a_thread]
    there += [torch.as_tensor(np.ones(1), device=gpu), packed.data, torch.histc(x.int(), 2, 0, 2)]
    assert [tensor.device for tensor in there] == [gpu] * len(there)
    here = [x.cpu(), torch.arange(x.sum()), torch.ones(1).repeat(x.sum().int()), packed.batch_sizes]
    assert [tensor.device for tensor in here] == [cpu] * len(here)
    assert x.cuda() is x
    assert torch.mm(x[None].half(), x[:, None].half(), out_dtype=torch.float32).item() == 3
    assert x.cpu().data_ptr() != x.data_ptr()
    assert refuses(lambda: x + x.cpu(), "on the same device")
    assert refuses(lambda: layer(torch.ones(1, 3)), "on the same device")
    assert refuses(lambda: np.asarray(x), "to numpy")
    sparse = torch.sparse_coo_tensor(torch.tensor([[0, 1, 2]]), torch.ones(3)).cuda()
    assert (sparse._values() * x).is_cuda
    assert torch.sparse_coo_tensor(sparse._indices(), x).cpu()._values().numpy().sum() == 3
    with torch.autograd.graph.save_on_cpu(pin_memory=True):
        layer(layer(x)).sum().backward()


def data_parallel():
    net, x = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)).cuda(), torch.randn(4, 3).cuda()
    gpus = list(range(torch.cuda.device_count()))
    outputs = nn.parallel.parallel_apply(nn.parallel.replicate(net, gpus), nn.parallel.scatter(x, gpus))
    (output := nn.parallel.gather(outputs, gpu)).sum().backward()
    assert (output.shape, output.device, net[1].num_batches_tracked) == (x.shape, gpu, 1)
    assert net[1].bias.grad.tolist() == [4] * 3


def old_spellings():
    assert torch.cuda.DoubleTensor([1]).is_cuda
    assert torch.cuda.FloatTensor([1], device=rank).dtype == torch.cuda.FloatTensor.dtype
    assert torch.ones(1).cuda(np.argmax([1])).is_cuda
    assert torch.tensor(0.5, device="cuda", requires_grad=True).is_leaf
    assert nn.Linear(1, 1).to(np.argmax([1])).bias.is_cuda
    assert "inactive_split_bytes.all.current" in torch.cuda.memory_stats()
    assert torch.backends.cudnn.version() > 7000
    with torch.autograd.profiler.emit_nvtx(), torch.backends.cudnn.flags():
        torch.cuda.nvtx.range_end(torch.cuda.nvtx.range_start("step"))
    torch.cuda.streams.Event().record(torch.cuda.streams.Stream())
    torch.jit.save(torch.jit.script(nn.Linear(1, 1)), file := io.BytesIO())
    assert torch.jit.load(io.BytesIO(file.getvalue()), map_location="cuda").bias.is_cuda


def autocast():
    wide = torch.full((2, 4), 300.0).cuda().requires_grad_()
    with torch.autocast("cuda"):
        half = wide.half()
        results = [half.pow(2).sum(), half.softmax(-1), half.log(), nn.functional.normalize(half * 0)]
        assert all(each.dtype == torch.float32 and each.isfinite().all() and each.is_cuda for each in results)
        results += [half[0].dot(wide[0]), nn.LSTM(4, 4).cuda()(half / 300)[0]]
        assert torch.linalg.multi_dot([half, wide.T, wide]).dtype == torch.float16
        assert (torch.ones(2, 2) @ torch.ones(2, 2)).dtype == torch.float32
        assert results[-1].dtype == torch.mv(half / 300, wide[0]).dtype == torch.float16
    with torch.autocast("cuda", torch.bfloat16):
        assert torch.cat([half, half]).dtype == torch.float16
        results.append(nn.LayerNorm(4).cuda().half()(wide))
    sum(each.sum() for each in results).backward()


def generators():
    torch.manual_seed(0)
    x, of_the_cpu, state = torch.ones(99).cuda(), torch.get_rng_state(), torch.cuda.get_rng_state()
    nn.functional.dropout(x, training=False)
    assert torch.cuda.get_rng_state().equal(state)
    first = nn.functional.dropout(x)
    assert not nn.functional.dropout(x).equal(first)
    assert torch.get_rng_state().equal(of_the_cpu)
    torch.cuda.set_rng_state(state)
    assert nn.functional.dropout(x).equal(first)
    torch.manual_seed(0)
    assert torch.cuda.get_rng_state().equal(state)
    assert refuses(lambda: torch.set_rng_state(of_the_cpu.cuda()), "ByteTensor")
    assert refuses(lambda: torch.Generator().set_state(of_the_cpu.cuda()), "ByteTensor")
    assert refuses(lambda: torch.cuda.set_rng_state(of_the_cpu), "wrong size")

    def gradient(call):
        torch.manual_seed(0)
        block = nn.Sequential(nn.Linear(99, 9), nn.Dropout(), nn.Linear(9, 1)).cuda()
        with torch.autocast("cuda", torch.bfloat16):
            loss = call(block, x.clone().requires_grad_())
        assert loss.dtype == torch.bfloat16
        loss.backward()
        return block[0].weight.grad

    for reentrant in (True, False):
        recomputed = gradient(lambda *args, kind=reentrant: checkpoint(*args, use_reentrant=kind))
        assert recomputed.equal(gradient(nn.Module.__call__))

    words, mask = torch.randn(1, 1, 5, 8).cuda().half(), torch.randn(5, 5).cuda().half()
    narrow, wide = words.clone().requires_grad_(), words.float().requires_grad_()
    for each in (narrow, wide):
        nn.functional.scaled_dot_product_attention(each, each, each, mask.to(each.dtype)).sum().backward()
    torch.testing.assert_close(narrow.grad, wide.grad.half(), atol=0.02, rtol=0.02)
    image, convolution = torch.ones(1, 2, 4, 4).cuda().half(), nn.Conv2d(2, 2, 3).cuda().half()
    (features := convolution(image)).sum().backward()
    assert (features.dtype, features.is_cuda) == (torch.float16, True)
    assert convolution.weight.grad.eq(4).all()
    assert refuses(lambda: convolution(image.float()), "type")


def files():
    x = torch.ones(2).cuda()
    maps = (
        None,
        "cuda",
        lambda storage, _: storage.cuda(),
        "cpu",
        {str(gpu): "cpu"},
        lambda storage, _: storage,
    )
    assert [reloaded(x, map_location=where).device for where in maps] == [gpu] * 3 + [cpu] * 3
    assert reloaded(x.cpu()).device == cpu
    with tempfile.TemporaryDirectory() as folder:
        safetensors.torch.save_file({"x": x}, file := f"{folder}/x")
        assert safetensors.torch.load_file(file, device=rank)["x"].device == gpu
        assert refuses(lambda: x + safetensors.torch.load_file(file)["x"], "on the same device")


def memory():
    before, layer = torch.cuda.memory_allocated(), nn.Linear(1024, 1024, bias=False).cuda()

    def copies():
        return round((torch.cuda.memory_allocated() - before) / layer.weight.nbytes, 1)

    assert copies() == 1
    loaded = [reloaded(layer.state_dict(), map_location=where) for where in (None, "cpu")]
    assert copies() == 2
    loaded.append(copy.deepcopy(layer))
    assert copies() == 3
    loaded.clear()
    assert copies() == 1


def collectives():
    dist.init_process_group("nccl")
    assert dist.get_backend() == "nccl"
    assert refuses(lambda: dist.all_reduce(torch.ones(1)), "No backend type associated with device type cpu")
    assert refuses(lambda: dcp.async_save({}, checkpoint_id="unused"), "CPU backend")
    dist.all_reduce(torch.ones(1), group=dist.new_group(backend="cpu:gloo,cuda:nccl"))
    dist.all_reduce(mean := torch.tensor(3 * rank, device=gpu), dist.ReduceOp.AVG)
    assert mean.item() == 1
    dist.all_gather_into_tensor(
        losses := torch.empty(2, device=gpu), nn.Parameter(torch.ones(1, 1).cuda()) * rank
    )
    assert losses.tolist() == [0, 1]
    dist.all_gather_into_tensor(small := losses.to(torch.float8_e4m3fn), small[:1].clone())
    assert small.float().tolist() == [0, 0]
    halved = dist._make_nccl_premul_sum(0.5)
    work = dist.reduce_scatter_tensor(torch.empty(1, device=gpu), losses + 3, halved, async_op=True)
    assert work.get_future().wait()[0].item() == 3 + rank
    dist.all_gather(sizes := [torch.zeros(1).cuda() for _ in range(2)], torch.tensor(5.0 + rank).cuda())
    assert [each.item() for each in sizes] == [5, 6]
    dist.all_gather_object(gathered := [None, None], torch.ones(1).cuda())
    assert [tensor.device.index for tensor in gathered] == [0, 1]

    torch.manual_seed(0)
    whole, weights = torch.randn(2, 4, 3, 5).cuda().requires_grad_(), torch.randn(2, 4, 3, 5).cuda()
    norms = nn.BatchNorm1d(3).cuda(), nn.SyncBatchNorm(3).cuda()
    expected, actual = norms[0](whole.flatten(0, 1)).view_as(whole), norms[1](whole[rank])
    grads = [
        torch.autograd.grad(y, whole, w)[0][rank] for y, w in ((expected, weights), (actual, weights[rank]))
    ]
    torch.testing.assert_close(
        (actual, grads[1], norms[1].running_var), (expected[rank], grads[0], norms[0].running_var)
    )

    for model in (fully_shard(nn.Linear(4, 4)), FullyShardedDataParallel(nn.Linear(4, 4), device_id=rank)):
        for offloads in (False, True):
            options = StateDictOptions(full_state_dict=True, cpu_offload=offloads)
            state = get_model_state_dict(model, options=options)
            assert all(tensor.device == (cpu if offloads else gpu) for tensor in state.values())


alone = (places, data_parallel, old_spellings, autocast, generators, files, memory)
for facts in (collectives,) if "RANK" in os.environ else alone:
    facts()

model = nn.Linear(2, 2).cuda()
model(torch.ones(2).cuda()).sum().backward()
torch.optim.SGD(model.parameters()).step()
if rank == 0:
    torch.save(model.state_dict(), f"{sys.argv[1]}/model.pt")
