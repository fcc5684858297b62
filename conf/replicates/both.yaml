kinds: [bootstrap, seed]
count: 3
index: null
share: 0.632
workers: auto
