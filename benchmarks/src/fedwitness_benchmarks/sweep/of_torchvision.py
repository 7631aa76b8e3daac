"""Every family of torchvision: its smallest variant, or a narrower one where its class takes sizes."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fedwitness_benchmarks.extras import needs
from fedwitness_benchmarks.sweep.specimen import ROWS, Batch, Specimen

Builders = dict[str, Callable[[], nn.Module]]
CLASSES = 10
SIDE = 64  # of an image: five halvings leave BatchNorm more than one value


def specimens() -> dict[str, Specimen]:
    models = needs("torchvision").models
    sides = {"InceptionV3": 75}
    found = {
        name: Specimen("classification", build, _pixels(3, *[sides.get(name, SIDE)] * 2))
        for name, build in _classifiers(models).items()
    }
    for name, build in _detectors(models).items():
        found[name] = Specimen("detection", build, _image_list, targets=_objects)
    for name, build in _segmenters(models).items():
        found[name] = Specimen("segmentation", build, _pixels(3, SIDE, SIDE))
    for name, build in _video_models(models).items():
        found[name] = Specimen("video", build, _pixels(3, 8, 32, 32))
    frame = _pixels(3, 128, 128)  # the least that RAFT's pyramid takes
    found["RAFT"] = Specimen("optical flow", models.optical_flow.raft_small, lambda: (*frame(), *frame(), 2))
    return found


def _pixels(*shape: int) -> Callable[[], Batch]:
    return lambda: (torch.rand(ROWS, *shape),)


def _classifiers(models: Any) -> Builders:
    def named(name: str, **options: Any) -> Callable[[], nn.Module]:
        return partial(models.get_model, name, num_classes=CLASSES, **options)

    swin = partial(models.SwinTransformer, [4, 4], 32, [2, 2], [2, 4], [4, 4], num_classes=CLASSES)
    fused, plain = models.efficientnet.FusedMBConvConfig, models.efficientnet.MBConvConfig
    stages = [fused(1, 3, 1, 24, 24, 1), fused(4, 3, 2, 24, 48, 2), plain(4, 3, 2, 48, 64, 2)]
    blocks = [models.convnext.CNBlockConfig(*sizes) for sizes in ((32, 64, 2), (64, None, 2))]
    bottlenecks = partial(models.ResNet, models.resnet.Bottleneck, [1] * 4, CLASSES)
    return {
        "AlexNet": lambda: _narrowed(models.AlexNet, CLASSES),
        "ConvNeXt": partial(models.ConvNeXt, blocks, 0.1, num_classes=CLASSES),
        "DenseNet": partial(models.DenseNet, 16, (2, 2, 2, 2), 32, num_classes=CLASSES),
        "EfficientNet": named("efficientnet_b0"),
        "EfficientNetV2": partial(models.EfficientNet, stages, 0.2, num_classes=CLASSES),
        "GoogLeNet": named("googlenet", init_weights=True),
        # Its second head needs images of 299 pixels. GoogLeNet keeps its own.
        "InceptionV3": named("inception_v3", init_weights=False, aux_logits=False),
        "MaxVit": partial(models.MaxVit, (SIDE, SIDE), 32, 4, [32, 64], [1, 1], 16, 0.1, num_classes=CLASSES),
        "MNASNet": named("mnasnet0_5"),
        "MobileNetV2": named("mobilenet_v2", width_mult=0.35),
        "MobileNetV3": named("mobilenet_v3_small"),
        "RegNet": partial(
            models.RegNet,
            models.regnet.BlockParams.from_init_params(4, 24, 24.0, 2.0, 8, se_ratio=0.25),
            CLASSES,
        ),
        "ResNet": partial(models.ResNet, models.resnet.BasicBlock, [1] * 4, CLASSES),
        "ResNeXt": partial(bottlenecks, groups=4, width_per_group=4),
        "ShuffleNetV2": named("shufflenet_v2_x0_5"),
        "SqueezeNet": named("squeezenet1_1"),
        "Swin": swin,
        "SwinV2": partial(
            swin,
            block=models.swin_transformer.SwinTransformerBlockV2,
            downsample_layer=models.swin_transformer.PatchMergingV2,
        ),
        "VGG": lambda: _narrowed(
            models.VGG, models.vgg.make_layers([16, "M", 32, "M", 64, 64, "M"], True), CLASSES, False
        ),
        "VisionTransformer": partial(models.VisionTransformer, SIDE, 16, 2, 4, 64, 128, num_classes=CLASSES),
        "WideResNet": partial(bottlenecks, width_per_group=72),
        "QuantizableShuffleNetV2": named("quantized_shufflenet_v2_x0_5"),
    }


def _narrowed(architecture: Callable[..., Any], *arguments: Any) -> nn.Module:
    """AlexNet or VGG with hidden layers of 64 units in place of 4,096, which no argument sets."""
    with torch.device("meta"):
        model = architecture(*arguments)
    features = [layer for layer in model.features if isinstance(layer, nn.Conv2d)][-1].out_channels
    model.avgpool, widths = nn.AdaptiveAvgPool2d(2), iter([(4 * features, 64), (64, 64), (64, CLASSES)])
    for at, layer in enumerate(model.classifier):
        if isinstance(layer, nn.Linear):
            model.classifier[at] = nn.Linear(*next(widths))
    for layer in model.to_empty(device="cpu").modules():
        getattr(layer, "reset_parameters", lambda: None)()
    return model


def _backbone() -> nn.Module:
    layers = [
        (nn.Conv2d(a, b, 3, 2, 1), nn.BatchNorm2d(b), nn.ReLU()) for a, b in ((3, 16), (16, 32), (32, 32))
    ]
    return nn.Sequential(*(nn.Sequential(*each) for each in layers))


def _detectors(models: Any) -> Builders:
    detection = models.detection
    anchors = partial(detection.anchor_utils.AnchorGenerator, ((16,), (24,), (32,)), ((1.0,),) * 3)

    def common() -> dict[str, Any]:
        layers = {"1": "0", "2": "1"}
        pyramid = detection.backbone_utils.BackboneWithFPN(_backbone(), layers, [32, 32], 32)
        return {"backbone": pyramid, "min_size": SIDE, "max_size": SIDE}

    def two_stages(architecture: Callable[..., nn.Module], **options: Any) -> nn.Module:
        counts = {f"rpn_post_nms_top_n_{mode}": 8 for mode in ("train", "test")}
        heads = {
            "box_head": detection.faster_rcnn.TwoMLPHead(32 * 7 * 7, 64),
            "box_predictor": detection.faster_rcnn.FastRCNNPredictor(64, 2),
        }
        return architecture(**common(), **heads, **counts, **options, rpn_anchor_generator=anchors())

    def ssd() -> nn.Module:
        boxes = detection.anchor_utils.DefaultBoxGenerator([[2]])
        return detection.ssd.SSD(_backbone(), boxes, (SIDE, SIDE), 2)

    masks, points = detection.mask_rcnn, detection.keypoint_rcnn
    return {
        "FasterRCNN": partial(two_stages, detection.FasterRCNN),
        "MaskRCNN": lambda: two_stages(
            detection.MaskRCNN,
            mask_head=masks.MaskRCNNHeads(32, [32], 1),
            mask_predictor=masks.MaskRCNNPredictor(32, 16, 2),
        ),
        "KeypointRCNN": lambda: two_stages(
            detection.KeypointRCNN,
            keypoint_head=points.KeypointRCNNHeads(32, [32]),
            keypoint_predictor=points.KeypointRCNNPredictor(32, 1),
        ),
        "FCOS": lambda: detection.FCOS(**common(), num_classes=2, anchor_generator=anchors()),
        "RetinaNet": lambda: detection.RetinaNet(**common(), num_classes=2, anchor_generator=anchors()),
        "SSD": ssd,
        "SSDlite": lambda: _resized(
            detection.ssdlite320_mobilenet_v3_large(num_classes=2, weights_backbone=None)
        ),
    }


def _resized(detector: Any) -> nn.Module:
    detector.transform.fixed_size = (SIDE, SIDE)
    return detector


def _image_list() -> Batch:
    return (list(torch.rand(ROWS, 3, SIDE, SIDE)),)


def _objects() -> list[dict[str, Tensor]]:
    """One square in each image, with all that any of the detectors asks of it."""
    mask = torch.zeros(1, SIDE, SIDE, dtype=torch.uint8)
    mask[:, 16:40, 16:40] = 1
    box, point = torch.tensor([[16.0, 16, 40, 40]]), torch.tensor([[[28.0, 28, 1]]])
    return [{"boxes": box, "labels": torch.tensor([1]), "masks": mask, "keypoints": point}] * ROWS


def _segmenters(models: Any) -> Builders:
    segmentation = models.segmentation

    def on_backbone(architecture: Callable[..., nn.Module], head: Callable[..., nn.Module]) -> nn.Module:
        features = models._utils.IntermediateLayerGetter(_backbone(), {"1": "aux", "2": "out"})
        return architecture(features, head(32, CLASSES), segmentation.fcn.FCNHead(32, CLASSES))

    return {
        "DeepLabV3": partial(on_backbone, segmentation.DeepLabV3, segmentation.deeplabv3.DeepLabHead),
        "FCN": partial(on_backbone, segmentation.FCN, segmentation.fcn.FCNHead),
        "LRASPP": partial(segmentation.lraspp_mobilenet_v3_large, num_classes=CLASSES, weights_backbone=None),
    }


def _video_models(models: Any) -> Builders:
    video, parts = models.video, models.video.resnet

    def s3d() -> nn.Module:
        model = video.s3d(num_classes=CLASSES)
        model.avgpool = nn.AdaptiveAvgPool3d(1)  # its own needs frames of 224 pixels
        return model

    # One block a stage, with the convolutions of R(2+1)D, of R3D, and of MC3's later stages.
    kinds = [parts.Conv2Plus1D, parts.Conv3DSimple, parts.Conv3DNoTemporal, parts.Conv3DNoTemporal]
    block = partial(video.mvit.MSBlockConfig, kernel_q=[3] * 3, kernel_kv=[3] * 3, stride_kv=[1, 2, 2])
    blocks = [block(1, 32, 32, stride_q=[1, 1, 1]), block(2, 32, 64, stride_q=[1, 2, 2])]
    return {
        "VideoResNet": partial(
            video.VideoResNet, parts.BasicBlock, kinds, [1] * 4, parts.R2Plus1dStem, CLASSES
        ),
        "MViT": partial(video.MViT, (32, 32), 8, blocks, True, False, True, True, num_classes=CLASSES),
        "S3D": s3d,
        "Swin3D": partial(
            video.SwinTransformer3d, [2, 4, 4], 32, [2, 2], [2, 4], [2, 4, 4], num_classes=CLASSES
        ),
    }
