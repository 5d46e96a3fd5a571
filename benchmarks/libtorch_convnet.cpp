// Trains for as many steps as each line of stdin says, and answers with the seconds that a step took.
// A negative number asks for one step on a batch that holds a NaN.

#include <torch/torch.h>

#include <chrono>
#include <iostream>

namespace nn = torch::nn;

int main(int, char** words) {
  const int64_t side = std::stoi(words[1]), width = std::stoi(words[2]), batch = std::stoi(words[3]);
  const int64_t pooled = ((side - 2) / 2 - 2) / 2;
  torch::manual_seed(0);
  nn::Sequential net(nn::Conv2d(1, width, 3), nn::MaxPool2d(2), nn::ReLU(), nn::Conv2d(width, 2 * width, 3),
                     nn::MaxPool2d(2), nn::ReLU(), nn::Flatten(), nn::Linear(2 * width * pooled * pooled, 4 * width),
                     nn::ReLU(), nn::Linear(4 * width, 10), nn::LogSoftmax(1));
  torch::optim::SGD optimizer(net->parameters(), torch::optim::SGDOptions(0.001).momentum(0.9));
  const auto images = torch::randn({16 * batch, 1, side, side});
  const auto labels = torch::randint(10, {16 * batch}, torch::kLong);

  for (int steps = 0; std::cin >> steps;) {
    if (steps < 0) images.data_ptr<float>()[0] = NAN;
    const auto start = std::chrono::steady_clock::now();
    for (int step = 0; step < std::abs(steps); ++step) {
      const int64_t first = step % 16 * batch;
      optimizer.zero_grad();
      const auto loss = torch::nll_loss(net->forward(images.narrow(0, first, batch)), labels.narrow(0, first, batch));
      loss.backward();
      optimizer.step();
      loss.item<float>();
    }
    std::cout << std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count() / steps << std::endl;
  }
}
