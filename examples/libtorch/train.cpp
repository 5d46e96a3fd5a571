// A classifier with a hand-written cross-entropy, which fails once it is confident. docs/libtorch.md says how to build.

#include <torch/torch.h>
#include <whynan/guard.h>

#include <iostream>

int main() {
  whynan::Guard guard;

  torch::manual_seed(0);
  const auto centres = 12 * torch::randn({3, 8});
  torch::nn::Sequential net(torch::nn::Linear(8, 32), torch::nn::ReLU(), torch::nn::Linear(32, 3));
  torch::optim::Adam optimizer(net->parameters(), 0.05);

  for (int step = 0; step < 200; ++step) {
    const auto labels = torch::randint(3, {32}, torch::kLong);
    const auto points = centres.index_select(0, labels) + torch::randn({32, 8});
    const auto probabilities = torch::softmax(net->forward(points), 1);
    const auto loss = -(torch::one_hot(labels, 3) * probabilities.log()).sum(1).mean();
    optimizer.zero_grad();
    loss.backward();
    optimizer.step();
    std::cout << "step " << step << ", loss " << loss.item<float>() << '\n';
  }
}
