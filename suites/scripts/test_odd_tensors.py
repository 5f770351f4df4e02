"""A loop may hold tensors of any layout, and looking at them breaks nothing."""

import pytest

from suites.scripts.test_late_faults import EPOCHS
from suites.subjects import passed

PARTS = "[torch.ones(2, 4), torch.ones(3, 4)]"
TENSORS = {
    "nested": f"torch.nested.nested_tensor({PARTS})",
    "jagged": f"torch.nested.nested_tensor({PARTS}, layout=torch.jagged)",
    "nested numbers": "torch.nested.nested_tensor([torch.ones(())])",
    "sparse": "torch.ones(1, 2).to_sparse()",
    "sparse number": "torch.ones(1).to_sparse()",
    "compressed": "torch.ones(1, 2).to_sparse_csr()",
    "meta": "torch.ones(1, device='meta')",
    "complex": "torch.ones(1, dtype=torch.cfloat).conj()",
    "opaque": "torch.ones(1).to_mkldnn()",
    "lazy": "torch.nn.UninitializedParameter()",
}


@pytest.mark.slow
@pytest.mark.parametrize("tensor", TENSORS.values(), ids=TENSORS)
def test_it_may_lie_in_a_variable_a_list_or_a_batch(play, tensor):
    edits = {
        "# make": "model.forward = lambda batch, _=None: batch @ model.weight.T + model.bias",
        "# feed": f"odd = {tensor}\n        both, named = [odd, odd], {{'a': odd, 'b': odd}}",
        "model(batch).square": "model(batch, both).square",
    }
    passed(play(EPOCHS, "python train.py", "resume", resume="{checkpoint}", edits=edits))
