// Hidden units that are more than a fixed function of one number.
#pragma once

#include "kernels/activations.hpp"
#include "kernels/group.hpp"
#include "layers/stage.hpp"

namespace fusemlp {

// max(0, x) + a min(0, x), with a learned a for each unit. Tensors: a.
template <class T>
class Prelu : public Stage<T> {
  using Stage<T>::in_;
  using Stage<T>::out_;

 public:
  explicit Prelu(const Site<T>& site)
      : Stage<T>(site), slopes_(site.tensor(0).data), terms_(site.backward_rows(), in_.width) {}

  void forward(const Step& /*step*/, const Share& share, Workspace<T>& /*workspace*/) override {
    for_each_vector<T>(share.rows, in_.width, [&](Index row, Index column) {
      const Vec<T> x = load(in_.value.at(row, column));
      store(out_.value.at(row, column), LeakyRelu::apply(x, load(slopes_ + column)).value);
    });
  }

  void backward(const Step& /*step*/, const Share& share, Workspace<T>& /*workspace*/) override {
    for_each_vector<T>(share.rows, in_.width, [&](Index row, Index column) {
      const Vec<T> x = load(in_.value.at(row, column));
      const Vec<T> gradient = load(out_.gradient.at(row, column));
      const Vec<T> slope = LeakyRelu::apply(x, load(slopes_ + column)).slope;
      store(in_.gradient.at(row, column), gradient * slope);
      store(terms_.at(row, column), gradient * min(x, Vec<T>(0)));
    });
  }

  void update(Range rows, const Updater<T>& updater, Member member, Cut /*cut*/,
              Workspace<T>& /*workspace*/) override {
    this->update_vector(0, terms_, rows, updater, member);
  }

 private:
  const T* slopes_;
  Buffer<T> terms_;
};

// The largest of several pieces, which lie one after another in the input. The first wins a tie.
template <class T>
class Maxout : public Stage<T> {
  using Stage<T>::in_;
  using Stage<T>::out_;

 public:
  explicit Maxout(const Site<T>& site)
      : Stage<T>(site), pieces_(in_.width / out_.width), winners_(site.rows, out_.width) {}

  void forward(const Step& /*step*/, const Share& share, Workspace<T>& /*workspace*/) override {
    const Index units = out_.width;
    for_each_vector<T>(share.rows, units, [&](Index row, Index column) {
      const T* pieces = in_.value.at(row, column);
      Vec<T> best = load(pieces);
      Vec<T> winner(0);
      for (Index piece = 1; piece < pieces_; ++piece) {
        const Vec<T> x = load(pieces + piece * units);
        const auto wins = (x > best) | isnan(x);
        best = select(wins, x, best);
        winner = select(wins, Vec<T>(static_cast<T>(piece)), winner);
      }
      store(out_.value.at(row, column), first_lanes(best, units - column));
      store(winners_.at(row, column), winner);
    });
  }

  // A piece's last vector spills zeros into the next piece, which is written after it.
  void backward(const Step& /*step*/, const Share& share, Workspace<T>& /*workspace*/) override {
    const Index units = out_.width;
    for (Index row = share.rows.begin; row < share.rows.end; ++row) {
      for (Index piece = 0; piece < pieces_; ++piece) {
        for (Index column = 0; column < units; column += kLanes<T>) {
          const auto won = load(winners_.at(row, column)) == static_cast<T>(piece);
          store_piece(in_.gradient.at(row, piece * units + column), piece * units + column,
                      select(won, load(out_.gradient.at(row, column)), Vec<T>(0)));
        }
      }
    }
  }

 private:
  // Stops at the end of the row, since the next row may be another thread's.
  void store_piece(T* to, Index column, Vec<T> value) const {
    const Index room = in_.gradient.stride - column;
    if (room >= kLanes<T>) return store(to, value);
    std::array<T, kLanes<T>> lanes;
    store(lanes.data(), value);
    std::copy_n(lanes.begin(), room, to);
  }

  Index pieces_;
  Buffer<T> winners_;
};

template <class T>
class Softmax : public Stage<T> {
  using Stage<T>::in_;
  using Stage<T>::out_;

 public:
  using Stage<T>::Stage;

  void forward(const Step& /*step*/, const Share& share, Workspace<T>& /*workspace*/) override {
    for (Index row = share.rows.begin; row < share.rows.end; ++row) {
      Group<T, false>{in_.value.at(row), nullptr, out_.value.at(row), in_.width, 0, {}, {}}
          .softmax();
    }
  }

  // p (g - sum of p g)
  void backward(const Step& /*step*/, const Share& share, Workspace<T>& /*workspace*/) override {
    for (Index row = share.rows.begin; row < share.rows.end; ++row) {
      const Group<T, false> group{
          out_.value.at(row), out_.gradient.at(row), in_.gradient.at(row), in_.width, 0, {}, {}};
      const Vec<T> mean = group.sum([&](Index j) { return group.output(j) * group.target(j); });
      for (Index j = 0; j < group.size(); ++j) {
        group.set_result(j, group.output(j) * (group.target(j) - mean));
      }
    }
  }

  [[nodiscard]] Index cycles() const override { return 40 + 20 * vectors_for<T>(in_.width); }
};

}  // namespace fusemlp
