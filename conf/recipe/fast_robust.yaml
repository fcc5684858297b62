# The shortest way to a robust network: Muon, half of the steps without an attack, and then N-FGSM.
name: fast_robust
epochs: 2
muon_lr: 0.03
warmup: 0.1
shift: 0
adversary: nfgsm
eps: auto
clean_share: 0.5
guard: true
validation: auto
