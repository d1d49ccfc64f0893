// The cursor and the selection of a grid. Only tiles that have been on screen can be selected.

export class GridSelection {
  seenTiles = new Map(); // position -> the tile as it was last displayed
  positions = new Set();
  cursor = null; // the position of the keyboard cursor
  anchor = null; // where a range starts

  togglePosition(position) {
    if (!this.seenTiles.has(position)) return;
    if (!this.positions.delete(position)) this.positions.add(position);
    this.anchor = position;
  }

  selectRange(from, to) {
    for (const position of this.seenTiles.keys()) {
      if (position >= Math.min(from, to) && position <= Math.max(from, to)) this.positions.add(position);
    }
  }

  /** Select the unlabeled tiles, or all if all are labeled: users often label the exceptions first. */
  selectSeen() {
    const unlabeled = [...this.seenTiles].filter(([, tile]) => !tile.isLabeled).map(([position]) => position);
    this.positions = new Set(unlabeled.length ? unlabeled : this.seenTiles.keys());
  }

  /** Clear the selection, or the cursor if nothing is selected. */
  clearStep() {
    if (!this.positions.size) this.cursor = null;
    this.positions.clear();
  }

  /** Return the positions that a label applies to. */
  getTargetPositions() {
    return this.positions.size ? [...this.positions] : [this.cursor].filter((position) => this.seenTiles.has(position));
  }
}
