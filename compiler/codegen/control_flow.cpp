#include "compiler/codegen/control_flow.h"

namespace kiln::codegen {
namespace {

llvm::BasicBlock* new_block(Builder& builder) {
  return llvm::BasicBlock::Create(builder.getContext(), "", builder.GetInsertBlock()->getParent());
}

/// Moves the arithmetic on addresses that a loop of one block repeats to just before it. The back end would leave it
/// where registers are scarce, and there it takes as many issue slots as a tile's multiply-adds.
void hoist_addresses(llvm::BasicBlock& loop, llvm::BasicBlock& before) {
  const auto varies = [&](const llvm::Value* operand) {
    const auto* source = llvm::dyn_cast<llvm::Instruction>(operand);
    return source != nullptr && source->getParent() == &loop;
  };
  for (llvm::Instruction& instruction : llvm::make_early_inc_range(loop)) {
    const bool is_arithmetic =
        llvm::isa<llvm::BinaryOperator, llvm::GetElementPtrInst, llvm::CmpInst, llvm::SelectInst>(instruction);
    if (is_arithmetic && instruction.getType()->isIntOrPtrTy() && !instruction.isIntDivRem() &&
        llvm::none_of(instruction.operand_values(), varies)) {
      instruction.moveBefore(before.getTerminator()->getIterator());
    }
  }
}

}  // namespace

llvm::Value* park(Builder& builder, const Carried& values) {
  llvm::BasicBlock& entry = builder.GetInsertBlock()->getParent()->getEntryBlock();
  llvm::Type* type = values.front()->getType();
  llvm::Value* memory = llvm::IRBuilder<>(&entry, entry.begin()).CreateAlloca(type, builder.getInt32(values.size()));
  for (std::size_t i = 0; i < values.size(); ++i)
    builder.CreateStore(values[i], builder.CreateConstGEP1_64(type, memory, i));
  return memory;
}

void emit_loop(Builder& builder, llvm::Value* begin, llvm::Value* end, Carried& carried,
               llvm::function_ref<void(llvm::Value*)> body) {
  llvm::BasicBlock* before = builder.GetInsertBlock();
  llvm::BasicBlock* top = new_block(builder);
  builder.CreateBr(top);
  builder.SetInsertPoint(top);
  const auto phi_from = [&](llvm::Value* first) {
    llvm::PHINode* phi = builder.CreatePHI(first->getType(), 2);
    phi->addIncoming(first, before);
    return phi;
  };
  llvm::PHINode* index = phi_from(begin);
  std::vector<llvm::PHINode*> phis;
  phis.reserve(carried.size());
  for (llvm::Value*& value : carried) value = phis.emplace_back(phi_from(value));

  body(index);
  if (builder.GetInsertBlock() == top) hoist_addresses(*top, *before);

  llvm::Value* next = builder.CreateNSWAdd(index, builder.getInt64(1));
  index->addIncoming(next, builder.GetInsertBlock());
  for (std::size_t i = 0; i < phis.size(); ++i) phis[i]->addIncoming(carried[i], builder.GetInsertBlock());
  llvm::BasicBlock* after = new_block(builder);
  builder.CreateCondBr(builder.CreateICmpNE(next, end), top, after);
  builder.SetInsertPoint(after);
}

void emit_loop_or_skip(Builder& builder, llvm::Value* begin, llvm::Value* end, Carried& carried,
                       llvm::function_ref<void(llvm::Value*)> body) {
  const Carried unchanged = carried;
  llvm::BasicBlock* before = builder.GetInsertBlock();
  llvm::BasicBlock* inside = new_block(builder);
  llvm::BasicBlock* after = new_block(builder);
  builder.CreateCondBr(builder.CreateICmpNE(begin, end), inside, after);
  builder.SetInsertPoint(inside);
  emit_loop(builder, begin, end, carried, body);
  llvm::BasicBlock* last = builder.GetInsertBlock();
  builder.CreateBr(after);
  builder.SetInsertPoint(after);
  for (std::size_t i = 0; i < carried.size(); ++i) {
    llvm::PHINode* phi = builder.CreatePHI(carried[i]->getType(), 2);
    phi->addIncoming(unchanged[i], before);
    phi->addIncoming(carried[i], last);
    carried[i] = phi;
  }
}

void emit_branch(Builder& builder, llvm::Value* condition, llvm::function_ref<void()> then,
                 llvm::function_ref<void()> otherwise) {
  llvm::BasicBlock* if_true = new_block(builder);
  llvm::BasicBlock* if_false = new_block(builder);
  llvm::BasicBlock* after = new_block(builder);
  builder.CreateCondBr(condition, if_true, if_false);
  for (const auto& [block, body] : {std::pair(if_true, then), std::pair(if_false, otherwise)}) {
    builder.SetInsertPoint(block);
    if (body) body();
    builder.CreateBr(after);
  }
  builder.SetInsertPoint(after);
}

}  // namespace kiln::codegen
