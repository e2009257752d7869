for (const slider of document.querySelectorAll(".slider input")) {
  const gallery = slider.closest(".gallery");
  const steps = gallery.querySelectorAll("template");
  const stage = gallery.querySelector(".stage");
  const show = () => {
    const step = steps[slider.value];
    // Clips have no height until they load, and the page would jump under the pointer.
    stage.style.minHeight = `${stage.offsetHeight}px`;
    stage.replaceChildren(document.importNode(step.content, true));
    gallery.querySelector("output").textContent = step.dataset.label;
    for (const video of stage.querySelectorAll("video")) video.muted = true;
  };
  slider.addEventListener("input", show);
  show();
}
