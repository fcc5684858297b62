# Plain SGD with Nesterov momentum and a triangular schedule: the defaults.
