import numpy as np

from tests.export.tiny_models import torch


def test_torch_takes_the_graphs_choice_only_among_equal_scores():
    from onnx_fp16.export.ties import FollowingTies

    scores = torch.tensor([[0.5, 0.9, 0.9, 0.9, 0.1]])
    with FollowingTies([np.array([[0, 1]]), np.array([[3, 2]])]):
        assert scores.topk(2, dim=1).indices.tolist() == torch.topk(scores, 2)[1].tolist() == [[3, 2]]
    with FollowingTies([np.array([[1, 0]])]):
        assert 0 not in scores.topk(2).indices
