# The papers' settings: section 4.2 of CoNMix's supplement, and section 3.2 of Sticker's.
# CoNMix's supplement gives no epochs, and Sticker's does not cover Office-Caltech, so Sticker's counts serve both.
conmix-office31:
  model: &deit {backbone: deit_small_patch16_224.fb_in1k}
  source: {epochs: 100}
  adapt: {lr: 0.003, lambda1: 4.0, lambda2: 0.2, lambda3: 0.2, alpha: 0.9}
conmix-office-home:
  model: *deit
  source: {epochs: 30}
  adapt: {lr: 0.005, lambda1: 4.0, lambda2: 0.2, lambda3: 0.2, alpha: 0.9}
conmix-office-caltech:
  model: *deit
  source: {epochs: 100}
  adapt: {lr: 0.001, lambda1: 4.0, lambda2: 1.0, lambda3: 0.2, alpha: 0.9}
conmix-visda:
  model: *deit
  source: {epochs: 10}
  adapt: {lr: 0.001, lambda1: 0.5, lambda2: 0.2, lambda3: 0.2, alpha: 0.9}
conmix-domainnet:
  model: *deit
  source: {epochs: 15}
  adapt: {lr: 0.001, lambda1: 7.0, lambda2: 0.6, lambda3: 0.2, alpha: 0.9}

# These keep the recipe's optimizer and learning rates. Add sticker-supplement for the supplement's.
sticker-office31: &office31
  model: &resnet {backbone: resnet50.tv_in1k}
  source: {epochs: 100}
  adapt: &sticker {epochs: 15, sticker: {scale: [0.1, 0.4], mixup_ratio: 0.4}}
sticker-office-caltech: *office31
sticker-office-home: {model: *resnet, source: {epochs: 30}, adapt: *sticker}
sticker-visda: {model: {backbone: resnet101.tv_in1k}, source: {epochs: 10}, adapt: *sticker}
sticker-domainnet: {model: *resnet, source: {epochs: 15}, adapt: *sticker}

# The adaptation procedure that Sticker's supplement states.
sticker-supplement:
  adapt:
    optimiser: round_robin
    goal_loss: entropy
    train_classifier: false
    subsidiary_weight: 1.0
    min_steps: 0
    lr: 0.001
    lr_schedule: inverse
    last_stage_lr_ratio: null
    sticker: {scale: [0.1, 0.4], mixup_ratio: 0.4, fraction: 1.0, keep_clean: true}
