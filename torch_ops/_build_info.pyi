torch: str
cuda: str
architectures: str
