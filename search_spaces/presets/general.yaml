# The built-in digit domains. Nothing is downloaded.
demo:
  trials: 4
  select_by: v_measure
  model: {backbone: test_resnet, image_size: 32, pretrained: false, flip: false}
  guide: {model: source}
  source: {epochs: 8, backbone_lr_ratio: 1.0, lr: 0.05}
  adapt: {epochs: 5, min_steps: 0}
  distill: {epochs: 8, backbone_lr_ratio: 1.0, trials: 2}

# ResNet-18 at 112 px, for real images on a CPU.
quick:
  model: {backbone: resnet18.tv_in1k, image_size: 112, frozen_stages: 2}
  source: {epochs: 5}
  adapt: {epochs: 3, min_steps: 0}
  distill: {epochs: 5, trials: 2}

# 224 px on a CPU: only the last backbone stage is trained.
short:
  model: {frozen_stages: 3}
  source: {epochs: 4, batch_size: 32}
  adapt: {epochs: 3, min_steps: 0, batch_size: 32}
