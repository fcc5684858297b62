# The shortest way to a robust network: Muon, first steps without an attack, then N-FGSM with a generalised loss.
name: fast_robust
epochs: 2
muon_lr: 0.03
warmup: 0.1
shift: 0
adversary: nfgsm
eps: auto
clean_share: 0.45
gce: 0.6
guard: true
validation: auto
