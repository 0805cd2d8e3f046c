# ResNet-18 on the built-in synthetic set: 50 kinds of screws, bolts and washers.
data: parts
model: timm/resnet18.tv_in1k
image_size: 96
out: runs/quickstart
