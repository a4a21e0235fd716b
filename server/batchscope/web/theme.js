// The light/dark toggle. This is a classic script, not a module, so it runs before the first paint.
const rootStyle = document.documentElement.style;
rootStyle.colorScheme = localStorage.getItem("theme") ?? "";

addEventListener("DOMContentLoaded", () => {
  document.getElementById("theme").onclick = () => {
    const systemScheme = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
    const currentScheme = rootStyle.colorScheme || systemScheme;
    rootStyle.colorScheme = currentScheme === "dark" ? "light" : "dark";
    localStorage.setItem("theme", rootStyle.colorScheme);
  };
});
