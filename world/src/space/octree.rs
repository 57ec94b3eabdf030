//! A loose octree of points, in arenas.
//!
//! A node's *cell* is a cube, and its *bounds* are twice as wide. A point is put in the leaf whose cell has it, and
//! stays for as long as it is within the bounds, so nearly every move is one store.
//!
//! Loose bounds overlap, which would make queries slow. So [`Octree::refresh`] packs the tree once a tick: it leaves
//! out the nodes with one child, fits a tight box round each of the rest, and lays boxes and points out so that a query
//! tests eight at once.

use std::ops::ControlFlow;

use arrayvec::ArrayVec;
use glam::DVec3;
use wide::f32x8;

use crate::bit_set;

/// How many times wider a node's bounds are than its cell.
const LOOSENESS: f64 = 2.0;

/// Half of the width of the root's cell, in metres.
const ROOT_HALF: f64 = (1 << 25) as f64;

/// The largest half-width of a leaf's cell, in metres. Within such a leaf, an `f32` is good to a millimetre.
const MAX_LEAF_HALF: f64 = 2048.0;

/// The smallest half-width of a leaf's cell, in metres. Such a leaf never splits, however many points it has.
const MIN_LEAF_HALF: f64 = 0.5;

/// The most levels that the tree can have.
const DEPTH: usize = 27;

/// A leaf splits when it would have more points than this.
const SPLIT_ABOVE: u32 = 64;

/// The children of a node are joined into one leaf when they have no more points than this between them.
const JOIN_AT: u32 = 32;

/// The index of no point, and of no leaf. It is past the end of every arena.
const NONE: u32 = u32::MAX;

/// The index of the root. The root is nobody's child, so among a node's children this stands for none.
const ROOT: u32 = 0;

#[derive(Clone, Copy)]
struct Node {
    centre: DVec3,
    half: f64,
    is_leaf: bool,
    children: [u32; 8],
    /// The key of the first point in a leaf's linked list.
    first: u32,
    count: u32,
}

impl Node {
    fn new(centre: DVec3, half: f64) -> Self {
        Self { centre, half, is_leaf: half <= MAX_LEAF_HALF, children: [ROOT; 8], first: NONE, count: 0 }
    }
}

#[derive(Clone, Copy)]
struct Point {
    position: DVec3,
    leaf: u32,
    next: u32,
    previous: u32,
}

/// What a query reads of a node: for a branch, its index in `branches`; for a leaf, its run of `blocks`.
#[derive(Clone, Copy, Default)]
struct Packed {
    start: u32,
    /// The length of a leaf's run, or zero for a branch.
    len: u32,
}

/// A packed node that has several children. Their boxes are relative to `origin`.
struct Branch {
    origin: DVec3,
    low: [f32x8; 3],
    high: [f32x8; 3],
    children: [Packed; 8],
}

/// Up to eight of a leaf's points, relative to `origin`. The lanes that are left over are infinitely far away.
struct PointBlock {
    origin: DVec3,
    offsets: [[f32; 8]; 3],
    keys: [u32; 8],
}

/// A subtree that has been packed.
#[derive(Clone, Copy)]
struct Subtree {
    packed: Packed,
    low: DVec3,
    high: DVec3,
    count: u32,
}

/// An index of points, whose keys are small numbers that the caller picks. It allocates only to grow past its largest
/// size so far.
pub struct Octree {
    nodes: Vec<Node>,
    free_nodes: Vec<u32>,
    /// The points, by key.
    points: Vec<Point>,
    top: Option<Packed>,
    branches: Vec<Branch>,
    blocks: Vec<PointBlock>,
}

impl Octree {
    pub fn with_capacity(points: usize) -> Self {
        let mut nodes = Vec::with_capacity(points / 2 + 8 * DEPTH);
        nodes.push(Node::new(DVec3::ZERO, ROOT_HALF));
        Self {
            free_nodes: Vec::with_capacity(nodes.capacity()),
            points: Vec::with_capacity(points),
            top: None,
            branches: Vec::with_capacity(points / 8 + DEPTH),
            blocks: Vec::with_capacity(points / 2 + DEPTH),
            nodes,
        }
    }

    /// Adds a point, or moves it. The position must be within 33,000 km of the origin on each axis.
    #[inline]
    pub fn put(&mut self, key: u32, position: DVec3) {
        if let Some(point) = self.points.get_mut(key as usize)
            && let Some(leaf) = self.nodes.get(point.leaf as usize)
            && (position - leaf.centre).abs().max_element() <= LOOSENESS * leaf.half
        {
            point.position = position;
        } else {
            self.remove(key);
            self.insert(key, position);
        }
    }

    pub fn remove(&mut self, key: u32) {
        let Some(point) = self.points.get_mut(key as usize).filter(|point| point.leaf != NONE) else { return };
        let Point { leaf, next, previous, .. } = *point;
        point.leaf = NONE;
        self.nodes[leaf as usize].count -= 1;

        if let Some(next) = self.points.get_mut(next as usize) {
            next.previous = previous;
        }
        match self.points.get_mut(previous as usize) {
            Some(previous) => previous.next = next,
            None => self.nodes[leaf as usize].first = next,
        }
    }

    fn insert(&mut self, key: u32, position: DVec3) {
        let point = Point { position, leaf: NONE, next: NONE, previous: NONE };
        self.points.resize(self.points.len().max(key as usize + 1), point);
        self.points[key as usize] = point;
        let mut at = ROOT;
        loop {
            let node = self.nodes[at as usize];
            if !node.is_leaf {
                at = self.child_towards(at, position);
            } else if node.count >= SPLIT_ABOVE && node.half > MIN_LEAF_HALF {
                self.split(at);
            } else {
                return self.link(key, at);
            }
        }
    }

    /// Returns the child whose cell has `position`, and makes that child if need be.
    fn child_towards(&mut self, parent: u32, position: DVec3) -> u32 {
        let Node { centre, half, children, .. } = self.nodes[parent as usize];
        let above = position.cmpge(centre);
        let octant = above.bitmask() as usize;
        if children[octant] != ROOT {
            return children[octant];
        }

        let child = Node::new(centre + DVec3::select(above, DVec3::ONE, DVec3::NEG_ONE) * half / 2.0, half / 2.0);
        let index = self.free_nodes.pop().unwrap_or_else(|| {
            self.nodes.push(child);
            self.nodes.len() as u32 - 1
        });
        self.nodes[index as usize] = child;
        self.nodes[parent as usize].children[octant] = index;
        index
    }

    /// Puts a point at the front of a leaf's list.
    fn link(&mut self, key: u32, leaf: u32) {
        let node = &mut self.nodes[leaf as usize];
        let next = std::mem::replace(&mut node.first, key);
        node.count += 1;
        if let Some(next) = self.points.get_mut(next as usize) {
            next.previous = key;
        }
        self.points[key as usize] = Point { leaf, next, previous: NONE, ..self.points[key as usize] };
    }

    /// Turns a leaf into a branch. Its points start again from the root, because those that have left its cell belong
    /// to none of its children.
    fn split(&mut self, leaf: u32) {
        let node = &mut self.nodes[leaf as usize];
        let mut key = std::mem::replace(&mut node.first, NONE);
        node.is_leaf = false;
        node.count = 0;
        while let Some(&Point { position, next, .. }) = self.points.get(key as usize) {
            self.insert(key, position);
            key = next;
        }
    }

    /// Makes all changes so far visible to queries, and frees the nodes that are no longer needed.
    pub fn refresh(&mut self) {
        self.branches.clear();
        self.blocks.clear();
        self.top = self.pack(ROOT).map(|subtree| subtree.packed);
    }

    /// Packs a node and everything below it. Returns `None` if there are no points there.
    fn pack(&mut self, at: u32) -> Option<Subtree> {
        let node = self.nodes[at as usize];
        if node.is_leaf {
            return self.pack_leaf(&node);
        }

        let branches_before = self.branches.len();
        let blocks_before = self.blocks.len();
        let mut subtrees = ArrayVec::<Subtree, 8>::new();
        for (octant, child) in node.children.into_iter().enumerate().filter(|&(_, child)| child != ROOT) {
            match self.pack(child) {
                Some(subtree) => subtrees.push(subtree),
                None => {
                    self.nodes[at as usize].children[octant] = ROOT;
                    self.free_nodes.push(child);
                }
            }
        }

        let join = |a: Subtree, b: Subtree| Subtree {
            low: a.low.min(b.low),
            high: a.high.max(b.high),
            count: a.count + b.count,
            ..a
        };
        let whole = subtrees.iter().copied().reduce(join)?;
        if whole.count <= JOIN_AT && node.half <= MAX_LEAF_HALF {
            self.branches.truncate(branches_before);
            self.blocks.truncate(blocks_before);
            self.join_children(at);
            return self.pack(at);
        }
        if subtrees.len() == 1 {
            return Some(whole);
        }
        Some(Subtree { packed: self.pack_branch(&whole, &subtrees), ..whole })
    }

    /// Turns a branch into a leaf with its children's points. The children are all leaves, since they have no more
    /// points than their parent, and their bounds are within the parent's.
    fn join_children(&mut self, at: u32) {
        self.nodes[at as usize].is_leaf = true;
        for child in std::mem::take(&mut self.nodes[at as usize].children).into_iter().filter(|&child| child != ROOT) {
            let mut key = self.nodes[child as usize].first;
            while let Some(&Point { next, .. }) = self.points.get(key as usize) {
                self.link(key, at);
                key = next;
            }
            self.free_nodes.push(child);
        }
    }

    fn pack_leaf(&mut self, leaf: &Node) -> Option<Subtree> {
        let start = self.blocks.len() as u32;
        let mut key = leaf.first;
        let mut low = DVec3::INFINITY;
        let mut high = DVec3::NEG_INFINITY;
        while key != NONE {
            let mut block = PointBlock { origin: leaf.centre, offsets: [[f32::INFINITY; 8]; 3], keys: [NONE; 8] };
            for lane in 0..8 {
                let Some(&Point { position, next, .. }) = self.points.get(key as usize) else { break };
                for axis in 0..3 {
                    block.offsets[axis][lane] = (position[axis] - leaf.centre[axis]) as f32;
                }
                block.keys[lane] = key;
                low = low.min(position);
                high = high.max(position);
                key = next;
            }
            self.blocks.push(block);
        }
        let packed = Packed { start, len: self.blocks.len() as u32 - start };
        (leaf.count > 0).then_some(Subtree { packed, low, high, count: leaf.count })
    }

    fn pack_branch(&mut self, whole: &Subtree, subtrees: &[Subtree]) -> Packed {
        // Each box is widened by more than rounding to `f32` can take away.
        let margin = 1e-6 * (whole.high - whole.low).max_element();
        let mut low = [[f32::INFINITY; 8]; 3];
        let mut high = [[f32::INFINITY; 8]; 3];
        let mut children = [Packed::default(); 8];
        for (lane, subtree) in subtrees.iter().enumerate() {
            for axis in 0..3 {
                low[axis][lane] = (subtree.low[axis] - whole.low[axis] - margin) as f32;
                high[axis][lane] = (subtree.high[axis] - whole.low[axis] + margin) as f32;
            }
            children[lane] = subtree.packed;
        }

        let low = low.map(f32x8::from_array);
        let high = high.map(f32x8::from_array);
        self.branches.push(Branch { origin: whole.low, low, high, children });
        Packed { start: self.branches.len() as u32 - 1, len: 0 }
    }

    /// Calls `visit`, until it breaks, with the key of each point that was within `radius` of `centre` at the last
    /// [`refresh`](Self::refresh). Distances are good to a millimetre.
    #[inline]
    pub fn within(&self, centre: DVec3, radius: f64, mut visit: impl FnMut(u32) -> ControlFlow<()>) -> ControlFlow<()> {
        let limit = f32x8::splat((radius * radius).min(f32::MAX.into()) as f32);
        let seen_from = |origin: DVec3| (centre - origin).as_vec3().to_array().map(f32x8::splat);
        let near = |[x, y, z]: [f32x8; 3]| (x * x + y * y + z * z).simd_le(limit).to_bitmask();

        let mut stack = ArrayVec::<Packed, { 7 * DEPTH + 1 }>::new();
        if let Some(top) = self.top {
            stack.push(top);
        }
        while let Some(Packed { start, len }) = stack.pop() {
            if len == 0 {
                let branch = &self.branches[start as usize];
                let at = seen_from(branch.origin);
                let gap = |axis: usize| {
                    (branch.low[axis] - at[axis]).fast_max(at[axis] - branch.high[axis]).fast_max(f32x8::ZERO)
                };
                for lane in bit_set::members(near([gap(0), gap(1), gap(2)]).into()) {
                    stack.push(branch.children[lane]);
                }
                continue;
            }

            // Up to 64 points are tested before any is visited, because a branch on each test could not be predicted.
            for blocks in self.blocks[start as usize..][..len as usize].chunks(8) {
                let at = seen_from(blocks[0].origin);
                let hits = blocks.iter().rev().fold(0, |hits, block| {
                    let offset = |axis: usize| f32x8::from_array(block.offsets[axis]) - at[axis];
                    hits << 8 | u64::from(near([offset(0), offset(1), offset(2)]))
                });
                for lane in bit_set::members(hits) {
                    visit(blocks[lane / 8].keys[lane % 8])?;
                }
            }
        }
        ControlFlow::Continue(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn check(seed: u64) {
        let mut random = fastrand::Rng::with_seed(seed);
        let scale = *random.choice(&[0.0, 3.0, 300.0, 30_000.0, 6e6]).unwrap();
        let home = *random.choice(&[DVec3::ZERO, DVec3::new(6_378_137.0, 0.0, 0.0), DVec3::splat(-3.7e6)]).unwrap();
        let mut tree = Octree::with_capacity(0);
        let mut model = vec![None::<DVec3>; 600];
        let offset = |random: &mut fastrand::Rng| DVec3::from_array([(); 3].map(|()| (random.f64() - 0.5) * scale));
        for round in 0..30 {
            for (key, point) in (0..).zip(&mut model) {
                *point = match (*point, random.u32(..30)) {
                    (_, dice) if dice < round => None,
                    (Some(old), ..25) => Some(old + offset(&mut random) / 20.0),
                    _ => Some(home + offset(&mut random)),
                };
                match *point {
                    Some(position) => tree.put(key, position),
                    None => tree.remove(key),
                }
            }
            tree.refresh();
            for point in tree.points.iter().filter(|point| point.leaf != NONE) {
                let leaf = &tree.nodes[point.leaf as usize];
                assert!(leaf.is_leaf && (point.position - leaf.centre).abs().max_element() <= 2.0 * leaf.half);
            }
            for centre in model.iter().flatten().take(10) {
                let radius = random.f64() * scale.min(5000.0);
                let mut found = vec![0; model.len()];
                _ = tree.within(*centre, radius, |key| {
                    found[key as usize] += 1;
                    ControlFlow::Continue(())
                });
                for (point, times) in model.iter().zip(found) {
                    let beyond = point.map_or(f64::INFINITY, |point| point.distance(*centre) - radius);
                    assert!(times == u32::from(beyond <= 0.0) || (beyond.abs() < 0.002 && times <= 1), "seed {seed}");
                }
            }
        }

        for key in 0..600 {
            tree.remove(key);
        }
        tree.refresh();
        assert_eq!(tree.free_nodes.len() + 1, tree.nodes.len(), "seed {seed}");
    }

    #[test]
    fn it_finds_what_a_search_of_everything_finds_and_frees_every_node() {
        for seed in 0..60 {
            check(seed);
        }
    }
}
