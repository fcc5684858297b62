# The quickest sound verdict.
defaults: [strong, _self_]
names: [adaptive]
threats: [whitebox]
