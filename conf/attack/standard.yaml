# Our adaptive attacks, beside the usual ones of torchattacks, under every threat.
names: [adaptive, fgsm, pgd, eotpgd, apgd, cw, adaptive_query, square]
threats: [query, transfer, graybox, whitebox]
eps: 8/255
norm: linf
images: 200
clean_images: 5000
seed: 0
steps: 10
queries: 300
draws: null
curve: []
resubmit: []
surrogate: null
keep_mode: false
batch_size: null
save: false
