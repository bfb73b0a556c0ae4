torch: str
cuda: str
architectures: str
compiler: str
