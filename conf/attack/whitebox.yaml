# The quickest sound verdict.
names: [adaptive]
threats: [whitebox]
