"""NICE (Wang et al., arXiv 2310.10975): a mask and a box for every phrase of a narrative."""

from grounding_zoo.models.heads.nice.head import NICEHead

__all__ = ["NICEHead"]
