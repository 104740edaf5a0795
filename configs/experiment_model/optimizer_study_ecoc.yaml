# The fixed structure of experiment=optimizer_study.
code: class_means
