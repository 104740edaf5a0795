# Colour images through a frozen backbone of timm's. It needs the extra `pretrained`.
name: pretrained
backbone: resnet50.a1_in1k
size: null
batch_size: 32
cache: ~/.cache/softmmp/embeddings
