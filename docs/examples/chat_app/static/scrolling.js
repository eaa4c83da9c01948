// The conversation follows new content until the user scrolls up, and again once they return to the end.

const END_MARGIN_PIXELS = 2;

let isFollowing = true;
let isTargetPending = false;
let lastScrollTop = 0;

/** Scrolls to the end at the next render. With `hasTarget`, scrolls to the search hit once it is rendered. */
export function resetScrolling(hasTarget = false) {
  isFollowing = true;
  isTargetPending = hasTarget;
  lastScrollTop = 0;
}

/** Calls `updatePage`, and then restores the scroll position that the user expects. */
export function preserveScrolling(updatePage) {
  let scroller = document.querySelector(".scroller");
  if (scroller) {
    const { scrollTop, scrollHeight, clientHeight } = scroller;
    if (scrollHeight - scrollTop - clientHeight < END_MARGIN_PIXELS) isFollowing = true;
    else if (scrollTop < lastScrollTop) isFollowing = false;
  }
  updatePage();
  scroller = document.querySelector(".scroller");
  const target = isTargetPending && scroller.querySelector(".target");
  if (target) {
    isFollowing = isTargetPending = false;
    target.scrollIntoView({ block: "center" });
  }
  if (isFollowing) scroller.scrollTop = scroller.scrollHeight;
  lastScrollTop = scroller.scrollTop;
}
