"""Keep a path that one node sends to another from leading back to the sender's folder."""

import io
import pickle
from collections.abc import Sequence

from torch.distributed import distributed_c10d


def receive_paths_as_own(own: str, names: Sequence[str]) -> None:
    """For the rest of this process. The `names` of the nodes' folders must all have one length.

    On a cluster every node has the same path, and its own disk behind it. Here the paths differ, so a
    library that broadcasts rank 0's, as Lightning does, would otherwise find a shared disk.
    """

    def unpickler(stream: io.BytesIO) -> pickle.Unpickler:
        data = stream.getvalue()
        for name in names:
            # The name alone, as a pickled Path keeps its parts apart.
            data = data.replace(name.encode(), own.encode())
        return pickle.Unpickler(io.BytesIO(data))

    distributed_c10d._unpickler = unpickler  # type: ignore[assignment]
