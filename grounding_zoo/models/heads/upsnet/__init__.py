"""UPSNet (Xiong et al., CVPR 2019), with the Kronecker branch of Xue and Ye: panoptic segmentation."""

from grounding_zoo.models.heads.upsnet.head import UPSNetHead

__all__ = ["UPSNetHead"]
