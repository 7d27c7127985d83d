//! The arithmetic of reductions, which are made in the order of the ranks.

use bytemuck::Pod;

use crate::sys::nccl::Operation;

/// Combines one more rank's elements into a result.
#[derive(Clone, Copy)]
pub(super) struct Reduction {
    fold: fn(i32, &mut [u8], &[u8]),
    operator: i32,
}

fn pairwise<T: Pod>(result: &mut [u8], more: &[u8], combine: impl Fn(T, T) -> T) {
    for (ours, theirs) in result.chunks_exact_mut(size_of::<T>()).zip(more.chunks_exact(size_of::<T>())) {
        let combined = combine(bytemuck::pod_read_unaligned(ours), bytemuck::pod_read_unaligned(theirs));
        ours.copy_from_slice(bytemuck::bytes_of(&combined));
    }
}

macro_rules! fold {
    ($type:ty, $sum:ident, $product:ident) => {
        |operator, result, more| match operator {
            0 => pairwise(result, more, <$type>::$sum),
            1 => pairwise(result, more, <$type>::$product),
            2 => pairwise(result, more, <$type>::max),
            _ => pairwise(result, more, <$type>::min),
        }
    };
}

impl Reduction {
    /// `None` for what is not simulated: averages, custom operators, and floats of under 32 bits.
    pub(super) fn of(operation: &Operation) -> Option<Self> {
        use std::ops::{Add, Mul};
        let fold: fn(i32, &mut [u8], &[u8]) = match operation.datatype {
            0 => fold!(i8, wrapping_add, wrapping_mul),
            1 => fold!(u8, wrapping_add, wrapping_mul),
            2 => fold!(i32, wrapping_add, wrapping_mul),
            3 => fold!(u32, wrapping_add, wrapping_mul),
            4 => fold!(i64, wrapping_add, wrapping_mul),
            5 => fold!(u64, wrapping_add, wrapping_mul),
            7 => fold!(f32, add, mul),
            8 => fold!(f64, add, mul),
            _ => return None,
        };
        (0..4).contains(&operation.reduction).then_some(Self { fold, operator: operation.reduction })
    }

    pub(super) fn apply(self, mut result: Vec<u8>, more: &[u8]) -> Vec<u8> {
        (self.fold)(self.operator, &mut result, more);
        result
    }
}
