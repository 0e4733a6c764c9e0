# CoNMix: Table 7, Figure 1, section 3.8 and Table 5 of its supplement.
no-nuclear-norm: {adapt.lambda1: 0}
no-pseudo-labels: {adapt.lambda2: 0}
no-consistency: {adapt.lambda3: 0}
no-plr: {adapt.alpha: 1}
no-label-smoothing: {source.label_smoothing: 0}
hard-distillation: {distill.mixup_alpha: 0}

# Sticker: Table 4 of its supplement, the supplement's self-training loss, and adaptation without stickers.
no-self-training: {adapt.losses: [diversity, subsidiary]}
no-diversity: {adapt.losses: [self_training, subsidiary]}
no-subsidiary: {adapt.losses: [self_training, diversity]}
no-stickers: {adapt.losses: [self_training, diversity], adapt.sticker.fraction: 0}
neighbourhood-entropy: {adapt.goal_loss: entropy}
