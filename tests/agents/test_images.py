import numpy as np
import pytest
import torch
from gymnasium import spaces

from recallrl.agents.networks.images import ImageEncoder


@pytest.mark.parametrize("shape", [(36, 36), (3, 43, 36), (44, 59, 3), (4, 84, 84)])
def test_encodes_any_image_size_and_channel_order(shape):
    encoder = ImageEncoder(spaces.Box(0, 255, shape, np.uint8), 8)
    images = torch.randint(256, (5, *shape), dtype=torch.uint8)
    encoder.update_statistics(images)
    assert encoder(images).shape == (5, 8)


def test_features_are_invariant_to_static_background():
    objects, features = torch.randint(100, (8, 40, 40, 3), dtype=torch.uint8), []
    for background in (0, torch.randint(150, (40, 40, 3), dtype=torch.uint8)):
        torch.manual_seed(0)
        encoder = ImageEncoder(spaces.Box(0, 255, (40, 40, 3), np.uint8), 8)
        encoder.update_statistics(objects + background)
        features.append(encoder(objects + background))
    torch.testing.assert_close(*features)
    assert features[0].std(dim=0).max() > 0.01
